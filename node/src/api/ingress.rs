//! The ingress's hosts and certificates, and maintenance.

use axum::{Json, extract::Path, response::Response};
use mesh_api::{AddHost, BeginMaintenance, Changed, FailureKind, IngressView};
use mesh_core::{
    catalog::{
        CertificateCommand, Command, DnsState, IngressCommand,
        view::{
            certificates::{self, Validation},
            domains,
        },
    },
    model::{
        AccessRole::{Admin, Deploy, Read},
        Maintenance, normal_host, parse_network,
    },
};
use mesh_os::clock;

use super::{
    Reply,
    caller::Acting,
    openapi::{Body, Route},
    view::Reader,
};
use crate::certificates::describe;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET ingress", list, "List the ingress's rules, with their certificates")
            .lists::<IngressView>(),
        Route::new(Read, "GET ingress/{host}", get, "List one host's rules, with its certificate")
            .lists::<IngressView>(),
        Route::new(Deploy, "POST ingress/{host}", add, "Add a host with the rules of another")
            .takes(Body::json::<AddHost>())
            .changes(),
        Route::new(Deploy, "DELETE ingress/{host}", remove, "Remove an added host").changes(),
        Route::new(Admin, "POST ingress/{host}/retry", retry, "Retry a certificate order now")
            .changes(),
        Route::new(Admin, "POST ingress/{host}/renew", renew, "Order a new certificate now")
            .changes(),
        Route::new(Deploy, "POST maintenance/{*service}", begin, "Show the maintenance page")
            .takes(Body::json::<BeginMaintenance>())
            .changes(),
        Route::new(Deploy, "DELETE maintenance/{*service}", end, "End a service's maintenance")
            .changes(),
    ]
}

async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    view.reply(describe(&view.catalog, None, clock::wall()))
}

async fn get(reader: Reader, Path(host): Path<String>) -> Reply<Response> {
    let (view, host) = (reader.view().await, normal_host(&host));
    let rows = describe(&view.catalog, Some(&host), clock::wall());
    if rows.is_empty() {
        let why = format!("there is no host `{host}`; `meshnode ingress ls` lists them");
        return Err(FailureKind::NotFound.because(why));
    }
    Ok(view.reply(rows))
}

async fn add(
    Acting(admission): Acting,
    Path(host): Path<String>,
    Json(AddHost { like }): Json<AddHost>,
) -> Reply<Json<Changed>> {
    let writing = admission.write(|it| Ok(Command::Ingress(domains::addition(it, &host, &like)?)));
    writing.await.map(Json)
}

async fn remove(Acting(admission): Acting, Path(host): Path<String>) -> Reply<Json<Changed>> {
    let command = Command::Ingress(IngressCommand::RemoveHost(normal_host(&host)));
    admission.write(|_| Ok(command)).await.map(Json)
}

async fn retry(Acting(admission): Acting, Path(host): Path<String>) -> Reply<Json<Changed>> {
    let host = normal_host(&host);
    let writing = admission.write(|catalog| {
        let is_waiting = catalog.domains.by_host.contains_key(&host)
            && certificates::awaits_dns(catalog, &host, Validation::HttpOnceItLeadsHere);
        Ok(match is_waiting {
            true => Command::Ingress(IngressCommand::RecordDns(vec![(host, DnsState::Unchecked)])),
            false => Command::Certificate(CertificateCommand::Retry(host)),
        })
    });
    writing.await.map(Json)
}

async fn renew(Acting(admission): Acting, Path(host): Path<String>) -> Reply<Json<Changed>> {
    admission
        .write(|it| Ok(Command::Certificate(certificates::renewal(it, &host)?)))
        .await
        .map(Json)
}

async fn begin(
    acting: Acting,
    Path(service): Path<String>,
    Json(BeginMaintenance { allow }): Json<BeginMaintenance>,
) -> Reply<Json<Changed>> {
    let allowed = allow.iter().map(|it| parse_network(it.trim())).collect::<Result<_, _>>();
    let allowed = allowed.map_err(|why| FailureKind::Invalid.because(why))?;
    maintain(acting, &service, Some(Maintenance { allowed })).await
}

async fn end(acting: Acting, Path(service): Path<String>) -> Reply<Json<Changed>> {
    maintain(acting, &service, None).await
}

async fn maintain(
    Acting(admission): Acting,
    name: &str,
    wanted: Option<Maintenance>,
) -> Reply<Json<Changed>> {
    let writing = admission.write(|catalog| {
        Ok(Command::Ingress(IngressCommand::Maintain(catalog.find_service(name)?.id, wanted)))
    });
    writing.await.map(Json)
}
