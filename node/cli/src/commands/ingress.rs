//! `meshnode ingress`, and the ingress rules that `check` prints.

use anyhow::Result;
use mesh_api::{
    IngressView,
    client::{Client, escape},
};
use mesh_core::{
    ingress::{self, Source, has_traefik_labels},
    model::ServiceSpec,
    text,
};

use crate::output::{self, Column, or_dash, say, say_line, show_table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List hosts and paths, with their services and their certificates' issuers and expiry
    Ls,
    /// Retry a host's failed certificate order now, without waiting for the backoff
    Retry { host: String },
}

pub async fn run(client: &Client, command: Option<Command>) -> Result<()> {
    if let Some(Command::Retry { host }) = command {
        return client.change(&format!("ingress/{}/retry", escape(&host)), &()).await.map(drop);
    }
    let columns: [Column<IngressView>; _] = [
        ("HOST", |it| it.host.clone()),
        ("PATH", |it| it.path.clone()),
        ("SERVICE", |it| format!("{}/{}", it.project, it.service)),
        ("TLS", |it| it.tls.clone()),
        ("ISSUER", |it| or_dash(it.issuer.as_ref())),
        ("EXPIRES", |it| or_dash(it.expires_at)),
        ("PROBLEM", |it| it.problem.clone().unwrap_or_default()),
    ];
    client.get("ingress").await.map(|all: Vec<_>| show_table(&all, columns))
}

/// Prints the rules as a mesh would apply them with `traefik-labels` on and no other project.
pub fn show_rules(specs: &[ServiceSpec]) {
    let sources = specs.iter().map(|it| Source {
        name: &it.name,
        template: &it.template,
        labels: Some(&it.settings.labels),
    });
    let sources: Vec<_> = sources.collect();
    let readings = ingress::read(&sources);
    for (spec, reading) in specs.iter().zip(&readings) {
        let name = &spec.name.name;
        reading.problems.iter().for_each(|why| output::warn(format_args!("{name}: {why}")));
        if !output::wants_json() {
            reading.rules.iter().for_each(|rule| say_line(format_args!("{name}: {rule}")));
        }
    }
    let unused = ingress::unused_middlewares(&sources);
    for (service, name) in &unused {
        output::warn(format_args!(
            "{}: no router in these files uses the middleware `{name}`; if Traefik applied it to \
             an entry point, add the label `traefik.entrypoints.NAME.http.middlewares={name}`",
            service.name
        ));
    }
    let labels = || specs.iter().map(|it| &it.settings.labels);
    if !labels().any(has_traefik_labels) || output::wants_json() {
        return;
    }
    let verdict = match readings.iter().map(|it| it.problems.len()).sum::<usize>() + unused.len() {
        0 => "are fully supported".into(),
        count => format!("are only partly supported ({})", text::count(count, "warning")),
    };
    say(format_args!("Traefik's labels {verdict}; set `traefik-labels` to apply them"));
    let entry_points = Vec::from_iter(labels().flat_map(ingress::entry_point_labels));
    for (key, value) in &entry_points {
        say_line(format_args!("Applies to the routers of every project: {key}={value}"));
    }
    if entry_points.is_empty() && labels().any(ingress::has_traefik_routers) {
        say("These files put no middleware on Traefik's entry points. If Traefik's own \
             configuration does, add the label `traefik.entrypoints.NAME.http.middlewares`, or \
             that middleware will not apply");
    }
}
