//! `meshnode ingress`, and the ingress rules that `check` prints.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use mesh_api::{
    AddHost, BeginMaintenance, CertificateState, IngressView,
    client::{Client, escape},
};
use mesh_core::{
    ingress::{self, Source, has_traefik_labels},
    model::ServiceSpec,
    text,
};

use tokio::time::sleep;

use crate::{
    exit::Exit,
    output::{self, Column, or_dash, say, say_line, show_table},
    wait::{WaitOptions, Waiter},
};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List hosts and paths, with their services and their certificates' issuers and expiry
    Ls { host: Option<String> },
    /// Serve one more host with all the rules of an existing one, without a deploy
    Add {
        host: String,
        /// The host whose rules it gets
        #[arg(long, value_name = "HOST")]
        like: String,
    },
    /// Remove a host that was added
    Rm { host: String },
    /// Replace a host's certificate and its key now, and wait for that
    Renew {
        host: String,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Retry a host's failed certificate order, or its DNS lookup, without waiting for the backoff
    Retry { host: String },
}

#[derive(clap::Subcommand)]
pub enum Maintenance {
    /// Show visitors the maintenance page, with status 503. The tasks keep running
    On {
        service: String,
        /// An address or a network that still reaches the service
        #[arg(long, value_name = "ADDRESS", value_delimiter = ',')]
        allow: Vec<String>,
    },
    /// Let visitors reach the service again
    Off { service: String },
}

pub async fn run(client: &Client, command: Option<Command>) -> Result<Exit> {
    match command.unwrap_or(Command::Ls { host: None }) {
        Command::Ls { host } => ls(client, &host.as_deref().map_or("ingress".into(), path)).await?,
        Command::Add { host, like } => {
            let changed = client.change(&path(&host), &AddHost { like: like.clone() }).await?;
            output::show(&changed, |_| {
                say_line(format_args!(
                    "{host} has the rules of {like}; `meshnode ingress ls {host}` shows its \
                     certificate"
                ))
            });
        }
        Command::Rm { host } => {
            let changed = client.delete(&path(&host)).await?;
            output::show(&changed, |_| say_line(format_args!("removed {host}")));
        }
        Command::Renew { host, wait } => return renew(client, &host, Waiter::new(&wait)?).await,
        Command::Retry { host } => {
            drop(client.change(&format!("{}/retry", path(&host)), &()).await?)
        }
    }
    Ok(Exit::Done)
}

fn path(host: &str) -> String {
    format!("ingress/{}", escape(host))
}

async fn ls(client: &Client, path: &str) -> Result<()> {
    let columns: [Column<IngressView>; _] = [
        ("HOST", |it| it.host.clone()),
        ("PATH", |it| it.like.as_ref().map_or(it.path.clone(), |like| format!("like {like}"))),
        ("SERVICE", |it| format!("{}/{}", it.project, it.service)),
        ("TLS", |it| it.tls.clone()),
        ("ISSUER", |it| or_dash(it.issuer.as_ref())),
        ("EXPIRES", |it| or_dash(it.expires_at)),
        ("PROBLEM", |it| it.problem.clone().unwrap_or_default()),
    ];
    client.get(path).await.map(|all: Vec<_>| show_table(&all, columns))
}

async fn renew(client: &Client, host: &str, mut waiter: Waiter) -> Result<Exit> {
    let changed = client.change(&format!("{}/renew", path(host)), &()).await?;
    output::show(&changed, |_| say_line(format_args!("{host}: ordering a new certificate")));
    if waiter.detach {
        return Ok(Exit::Done);
    }
    let ordered = async {
        loop {
            let rows: Vec<IngressView> = client.get(&path(host)).await?;
            let row = rows.into_iter().find(|it| it.tls == "auto");
            match row.context("the host no longer gets a certificate")? {
                it if it.certificate == CertificateState::Ordering => sleep(POLL_INTERVAL).await,
                it => return anyhow::Ok(it),
            }
        }
    };
    match waiter.until_interrupted(ordered).await {
        Ok(row) => match row? {
            IngressView { problem: Some(why), .. } => bail!("{host}: {why}"),
            IngressView { expires_at, .. } => {
                say_line(format_args!("{host}: renewed, until {}", or_dash(expires_at)));
                Ok(Exit::Done)
            }
        },
        Err(exit) => {
            output::note("stopped waiting; the order continues in the background");
            Ok(exit)
        }
    }
}

pub async fn maintain(client: &Client, command: Maintenance) -> Result<()> {
    let path = |service: &str| format!("maintenance/{}", escape(service));
    let (changed, state) = match command {
        Maintenance::On { service, allow } => {
            (client.change(&path(&service), &BeginMaintenance { allow }).await?, "in maintenance")
        }
        Maintenance::Off { service } => (client.delete(&path(&service)).await?, "open to visitors"),
    };
    output::show(&changed, |_| {});
    changed.services.iter().for_each(|it| say(format_args!("{}: {state}", it.name)));
    Ok(())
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
