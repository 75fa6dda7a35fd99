//! `meshnode setup`: from bare hosts to a mesh.
//!
//! It looks at every host, makes a [plan](plan), shows it, and only then changes anything. It keeps
//! no state of its own, so after a failure the same command plans what is left.

mod facts;
mod plan;
mod session;
mod steps;

use std::{
    io::{IsTerminal, stdin},
    net::SocketAddr,
    time::{Duration, Instant},
};

use anyhow::{Context as _, Result};
use facts::{Facts, Mesh};
use futures::{StreamExt, future::try_join_all, stream};
use ipnet::IpNet;
use mesh_api::{CheckStatus, FailureKind, Token};
use mesh_core::{ids::check_name, text};
use plan::{Choices, Role};
use session::Session;
use steps::Target;

use super::doctor;
use crate::{
    connect::Destination,
    contexts::{Context, Contexts, LOCAL},
    exit::{Exit, invalid},
    output::{self, say, say_line},
    program::{Program, ProgramOptions},
    prompt,
    remote::{Host, SshHost},
};

const HOSTS_AT_ONCE: usize = 8;
/// A new node needs a moment for its tunnel and its first connections.
const SETTLING_TIME: Duration = Duration::from_secs(20);
/// The hosts that a context tries, and the nodes that a host joins through.
const ENTRY_POINTS: usize = 5;

#[derive(clap::Args)]
pub struct Options {
    /// The hosts, on which the user is root or can use sudo without a password
    #[arg(value_name = "ssh://[USER@]HOST[:PORT]", required = true, value_parser = ssh_host)]
    targets: Vec<SshHost>,
    /// The network on which the nodes reach each other [default: a subnet that they share]
    #[arg(long, value_name = "CIDR")]
    network: Option<IpNet>,
    /// Install the distribution's Docker on hosts that have no container engine
    #[arg(long)]
    install_docker: bool,
    /// Let the nodes through each other's ufw or firewalld
    #[arg(long)]
    open_firewall: bool,
    #[command(flatten)]
    program: ProgramOptions,
    /// Only list what would be changed
    #[arg(long)]
    dry_run: bool,
    /// Do not ask for confirmation
    #[arg(short, long)]
    yes: bool,
}

fn ssh_host(text: &str) -> Result<SshHost, String> {
    match text.parse() {
        Ok(Host::Ssh(host)) if host.socket.is_none() => Ok(host),
        _ => Err("expected ssh://[USER@]HOST[:PORT], such as ssh://root@10.0.0.1".into()),
    }
}

pub async fn setup(destination: Destination, options: Options) -> Result<Exit> {
    let (program, contexts) = (Program::open(options.program)?, Contexts::load()?);
    let context = destination.context.clone().or(contexts.current.clone());
    let context = context.filter(|it| it != LOCAL).unwrap_or("default".into());
    check_name("context", &context).map_err(invalid)?;

    let (sessions, hosts) = inspect(options.targets).await?;
    let is_saved = contexts.contexts.get(&context).is_some_and(|it| !lists_any(it, &hosts));
    // `--host` may name another mesh than the context's.
    let saved_as = destination.hosts.is_none().then_some(&*context);
    let (mesh, token) = match is_saved || saved_as.is_none() {
        true => {
            ask_mesh(destination, &context).await.map(|(mesh, token)| (Some(mesh), Some(token)))?
        }
        false => (hosts.iter().find_map(|it| Some(it.membership()?.0)), None),
    };
    let may_ask = !options.yes && !options.dry_run && stdin().is_terminal();
    let choices = Choices {
        program: program.blob.digest.hex(),
        network: options.network,
        installs_docker: options.install_docker || offer_docker(&hosts, may_ask)?,
        opens_firewall: options.open_firewall,
    };
    let newcomers = hosts.iter().filter(|it| it.membership().is_none());
    let mismatch =
        |it: &Facts| Some(format!("{}: {}", it.label, program.mismatch(it.get("architecture")?)?));
    let plans = match (
        Vec::from_iter(newcomers.filter_map(mismatch)),
        plan::plan(&hosts, mesh.as_ref(), &choices),
    ) {
        (mismatches, Ok(plans)) if mismatches.is_empty() => plans,
        (mismatches, planned) => {
            mismatches.iter().chain(planned.err().iter().flatten()).for_each(output::note);
            return Err(FailureKind::Refused.because("nothing was changed").into());
        }
    };
    let targets = sessions.into_iter().zip(hosts).zip(plans);
    let targets =
        Vec::from_iter(targets.map(|((session, facts), plan)| Target { session, facts, plan }));

    let has_changes = print_plans(&targets, mesh.as_ref(), saved_as);
    if options.dry_run {
        return Ok(Exit::Done);
    }
    prompt::require_consent(options.yes || !has_changes)?;
    let members = Vec::from_iter(mesh.iter().flat_map(plan::addresses_of));
    let formed = form(&targets, &program, members, token).await;
    formed.context("setup did not finish; fix this, and run the same command again")?;
    saved_as.map_or(Ok(()), |it| save_context(it, &targets))?;
    examine(&targets).await
}

async fn inspect(hosts: Vec<SshHost>) -> Result<(Vec<Session>, Vec<Facts>)> {
    let mut sessions = Vec::new();
    for host in hosts {
        let label = host.to_string();
        sessions.push(Session::open(host).await.context(label)?);
    }
    let facts = try_join_all(sessions.iter().map(async |it| {
        let label = it.host.to_string();
        let printed = it.run(include_str!("inspect.sh"), &[]).await.context(label.clone())?;
        anyhow::Ok(Facts::new(label, it.host.host_name().into(), it.ssh_address, &printed))
    }));
    let facts = facts.await?;
    Ok((sessions, facts))
}

/// If so, those hosts say what the context's mesh is, even after they have been wiped.
fn lists_any(context: &Context, hosts: &[Facts]) -> bool {
    let is_given = |listed: &str| hosts.iter().find(|it| it.label == listed);
    let listed = Vec::from_iter(context.host.split(',').map(is_given));
    listed.iter().flatten().any(|it| it.membership().is_some())
        || listed.iter().all(Option::is_some)
}

async fn ask_mesh(destination: Destination, context: &str) -> Result<(Mesh, String)> {
    let destination = Destination { context: Some(context.into()), ..destination };
    let asked = destination.call(async |client, _| {
        let token: Token = client.get("token").await?;
        Ok((Mesh { nodes: client.nodes().await? }, token.token))
    });
    asked.await.with_context(|| {
        format!(
            "cannot add the hosts to the mesh of context {context} (to found another mesh, give a \
             new name with --context)"
        )
    })
}

fn offer_docker(hosts: &[Facts], may_ask: bool) -> Result<bool> {
    let lacking = text::list(hosts.iter().filter(|it| plan::lacks_engine(it)).map(|it| &it.label));
    if lacking.is_empty() {
        return Ok(false);
    }
    output::note(format_args!("There is no container engine on {lacking}."));
    if !may_ask {
        output::note("Only processes can run there, unless you add --install-docker.");
        return Ok(false);
    }
    prompt::ask("Install the distribution's Docker? It adds firewall rules of its own.")
}

/// Returns whether any host is to be changed.
fn print_plans(targets: &[Target], mesh: Option<&Mesh>, context: Option<&str>) -> bool {
    if let Some(mesh) = mesh {
        say(format_args!(
            "The mesh has the nodes {}.",
            text::list(mesh.nodes.iter().map(|it| &it.name))
        ));
    }
    for Target { facts, plan, .. } in targets {
        let changes = plan.changes();
        say_line(format_args!(
            "{}:{}",
            facts.label,
            if changes.is_empty() { " nothing to change" } else { "" }
        ));
        changes.iter().for_each(|it| say_line(format_args!("  {it}")));
    }
    context.inspect(|it| say(format_args!("This machine: save the context {it}")));
    targets.iter().any(|it| !it.plan.changes().is_empty())
}

/// Lets every host finish its step, so that none is left halfway because another has failed.
async fn on_each<'a, T>(
    targets: impl Iterator<Item = &'a Target>,
    at_once: usize,
    step: impl AsyncFn(&'a Target) -> Result<T>,
) -> Result<Vec<T>> {
    let steps =
        stream::iter(targets).map(async |it| step(it).await.context(it.facts.label.clone()));
    steps.buffered(at_once).collect::<Vec<_>>().await.into_iter().collect()
}

async fn form(
    targets: &[Target],
    program: &Program,
    mut members: Vec<SocketAddr>,
    token: Option<String>,
) -> Result<()> {
    on_each(targets.iter(), HOSTS_AT_ONCE, async |it| it.stage(program).await).await?;
    on_each(targets.iter(), HOSTS_AT_ONCE, Target::open_firewall).await?;
    check_ports(targets, &members).await?;
    on_each(targets.iter(), HOSTS_AT_ONCE, Target::install).await?;

    let with_role = |role| targets.iter().filter(move |it| it.plan.role == role);
    let founder = with_role(Role::Founder);
    on_each(founder.clone(), 1, async |it| it.start(&[], "").await).await?;
    members.extend(founder.clone().map(|it| it.plan.address));
    members.truncate(ENTRY_POINTS);
    let token = match (token, founder.chain(with_role(Role::Member)).next()) {
        (None, Some(member)) => member.token().await?,
        (token, _) => token.unwrap_or_default(),
    };
    on_each(with_role(Role::Joiner), HOSTS_AT_ONCE, async |it| it.start(&members, &token).await)
        .await
        .map(drop)
}

async fn check_ports(targets: &[Target], members: &[SocketAddr]) -> Result<()> {
    let checking = targets.iter().filter(|it| it.checks_ports());
    let blocked =
        on_each(checking, targets.len(), async |it| it.check_ports(targets, members).await);
    let blocked = blocked.await?.concat();
    if blocked.is_empty() {
        return Ok(());
    }
    blocked.iter().for_each(output::note);
    let remedy = match targets.iter().any(|it| it.facts.get("firewall").is_some()) {
        true if targets.iter().any(|it| !it.plan.firewall_rules.is_empty()) => {
            "name the mesh's other hosts too, or open the ports in the provider's firewall"
        }
        true => "add --open-firewall, or open them yourself",
        false => "open them in the hosts' or the provider's firewall, or choose another --network",
    };
    Err(FailureKind::Refused
        .because(format!("ports between the hosts are blocked; {remedy}"))
        .into())
}

fn save_context(name: &str, targets: &[Target]) -> Result<()> {
    Contexts::edit(|all| {
        let context = all
            .contexts
            .entry(name.into())
            .or_insert(Context { host: String::new(), access: None });
        let mut hosts = Vec::from_iter(context.host.split(',').filter(|it| !it.is_empty()));
        for label in targets.iter().map(|it| &*it.facts.label) {
            hosts.extend((!hosts.contains(&label) && hosts.len() < ENTRY_POINTS).then_some(label));
        }
        context.host = hosts.join(",");
        match all.current.get_or_insert(name.into()) == name {
            true => say(format_args!("Saved the context {name}. Commands now go to this mesh.")),
            false => say(format_args!(
                "Saved the context {name}. Switch with `meshnode context use {name}`."
            )),
        }
        Ok(())
    })
}

/// Runs `doctor` on each host.
async fn examine(targets: &[Target]) -> Result<Exit> {
    let began = Instant::now();
    let settled = async |target: &Target| loop {
        let mut checks = target.doctor().await?;
        checks.retain(|it| it.status != CheckStatus::Ok);
        let is_passing =
            |it: &mesh_api::Check| it.status == CheckStatus::Problem || it.subject == "encryption";
        if !checks.iter().any(is_passing) || began.elapsed() > SETTLING_TIME {
            return Ok(checks);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    };
    let findings = on_each(targets.iter(), HOSTS_AT_ONCE, settled).await?;
    let report = targets.iter().zip(&findings).map(|(it, checks)| {
        let (host, node, address) = (&it.facts.label, &it.plan.name, it.plan.address);
        serde_json::json!({"host": host, "node": node, "address": address, "findings": checks})
    });
    output::show(&Vec::from_iter(report), |_| {
        for (Target { plan, .. }, checks) in targets.iter().zip(&findings) {
            let verdict = if checks.is_empty() { "no problem" } else { "this" };
            say_line(format_args!("{}: `doctor` has found {verdict}", plan.name));
            doctor::print(checks);
        }
    });
    Ok(doctor::exit_for(&findings.concat()))
}
