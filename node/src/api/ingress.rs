//! The ingress's hosts and certificates.

use axum::{Json, extract::Path, response::Response};
use mesh_api::{Changed, IngressView};
use mesh_core::{
    catalog::{CertificateCommand, Command},
    model::AccessRole::{Admin, Read},
};
use mesh_os::clock;

use super::{Reply, caller::Acting, openapi::Route, view::Reader};
use crate::certificates::describe;

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET ingress", list, "List the ingress's rules, with their certificates")
            .lists::<IngressView>(),
        Route::new(Admin, "POST ingress/{host}/retry", retry, "Retry a certificate order now")
            .changes(),
    ]
}

async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    view.reply(describe(&view.catalog, None, clock::wall()))
}

async fn retry(Acting(admission): Acting, Path(host): Path<String>) -> Reply<Json<Changed>> {
    let command = Command::Certificate(CertificateCommand::Retry(host.to_ascii_lowercase()));
    admission.write(|_| Ok(command)).await.map(Json)
}
