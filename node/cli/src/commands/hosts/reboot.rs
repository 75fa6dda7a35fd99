//! `node reboot`.

use std::{collections::BTreeSet, time::Duration};

use anyhow::Result;
use mesh_api::{HostStatus, NodeView, RebootNode, client::Client};
use mesh_core::{
    ids::SlotNo,
    status::{DrainAction, DrainStep, ServiceStatus, TaskStatus},
    text,
};

use super::{choose, interrupted, order, peek, poll, recovery::Baseline, status};
use crate::{
    commands::drain,
    exit::Exit,
    flags, once,
    output::{self, say},
    progress::Progress,
    prompt,
    stop::Stop,
    wait::{WaitOptions, Waiter},
};

const UNDO_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "NODE", required_unless_present = "all")]
    nodes: Vec<String>,
    /// Every node
    #[arg(long, conflicts_with = "nodes")]
    all: bool,
    /// Move the volumes that pin tasks to a node, instead of stopping those tasks for its reboot
    #[arg(long)]
    move_volumes: bool,
    /// Do not ask before stopping a task that cannot leave its node
    #[arg(short, long)]
    yes: bool,
    /// Only say which tasks would stop
    #[arg(long)]
    dry_run: bool,
    /// How long to wait for each drain, each reboot, and the services after it
    #[arg(long, value_name = "T", default_value = "15m", value_parser = flags::duration)]
    timeout: Duration,
}

/// A service's name, and one of its slots.
type Slot = (String, SlotNo);

fn slot_of(step: &DrainStep) -> Slot {
    (format!("{}/{}", step.project, step.service), step.slot)
}

pub async fn run(client: &Client, options: Options) -> Result<Exit> {
    let (nodes, mut agreed) = (choose(client, &options.nodes).await?, BTreeSet::new());
    // All are checked before the first is changed.
    for node in &nodes {
        let boot_id = status(client, node).await?.boot_id;
        order(client, node, "reboot", &RebootNode { boot_id, activate: false, dry_run: true })
            .await?;
        agreed.extend(announce_stops(client, node, options.move_volumes, &agreed).await?);
    }
    if options.dry_run {
        say(format_args!("would reboot, in turn: {}", text::list(nodes.iter().map(|it| &it.name))));
        return Ok(Exit::Done);
    }
    prompt::require_consent(options.yes || agreed.is_empty())?;

    // Whatever ends this command, it must be able to undo a drain first.
    let mut stop = Stop::listen()?;
    output::outlive_reader();
    for node in &nodes {
        let baseline = Baseline::take(client).await?;
        if options.move_volumes {
            let (id, mut waiter) = (node.id.to_string(), Waiter::new(&WaitOptions::default())?);
            let moving = stop.unless_stopped(drain::move_volumes(client, &id, &mut waiter));
            match moving.await.unwrap_or(Ok(Exit::Interrupted))? {
                Exit::Done => {}
                exit => return Ok(exit),
            }
        }
        // The earlier drains have moved tasks, and the mesh may have changed in other ways.
        let more = announce_stops(client, node, false, &agreed).await?;
        if prompt::require_consent(options.yes || more.is_empty()).is_err() {
            output::note(format_args!("{} and the nodes after it were not rebooted", node.name));
            return Ok(Exit::Halted);
        }
        agreed.extend(more);
        match reboot(client, node, options.timeout, &mut stop).await? {
            Exit::Done => {}
            exit => return Ok(exit),
        }
        let regaining = baseline.until_regained(client, node, options.timeout);
        match stop.unless_stopped(regaining).await {
            Some(true) => say(format_args!("{}: rebooted, and healthy", node.name)),
            Some(false) => return Ok(Exit::Halted),
            None => return Ok(interrupted(node, "reboot")),
        }
    }
    say("Tasks stay where the drains have put them. `meshnode rebalance` spreads them again.");
    Ok(Exit::Done)
}

/// Prints and returns the slots that the reboot would stop or part from their data, other than the
/// `known` ones.
async fn announce_stops(
    client: &Client,
    node: &NodeView,
    moves_volumes: bool,
    known: &BTreeSet<Slot>,
) -> Result<Vec<Slot>> {
    let mut slots = Vec::new();
    for step in drain::preview(client, &node.id.to_string()).await? {
        let slot @ (service, number) = &slot_of(&step);
        let fate = match (step.action, &step.volume) {
            _ if known.contains(slot) => continue,
            (_, Some(_)) if moves_volumes => continue,
            (DrainAction::Stay, _) if is_protected(client, service).await? => continue,
            (DrainAction::Stay, _) => {
                format!("stops until the host is back: {}", step.reason.unwrap_or_default())
            }
            (DrainAction::Move, Some(volume)) => {
                format!("is relocated without its volume {volume}")
            }
            (DrainAction::Finish, _) => {
                let name = &node.name;
                output::say_line(format_args!(
                    "{name}: {service}.{number} is a running job, and is waited for"
                ));
                continue;
            }
            _ => continue,
        };
        output::say_line(format_args!("{}: {service}.{number} {fate}", node.name));
        slots.push(slot.clone());
    }
    Ok(slots)
}

/// Whether it is a database that can do without any one of its copies.
async fn is_protected(client: &Client, service: &str) -> Result<bool> {
    let status: ServiceStatus = client.get(&format!("services/{service}")).await?;
    Ok(status.replication.as_ref().is_some_and(|it| it.protected))
}

/// Says why, unless the host is back. A node that is not rebooted does not stay drained.
async fn reboot(
    client: &Client,
    node: &NodeView,
    limit: Duration,
    stop: &mut Stop,
) -> Result<Exit> {
    let (name, boot_id) = (&node.name, status(client, node).await?.boot_id);
    let is_active = |it: &NodeView| it.id == node.id && it.availability != "drained";
    let activate = client.nodes().await?.iter().any(is_active);
    let steps = drain::preview(client, &node.id.to_string()).await?;
    let staying = steps.iter().filter(|it| it.action == DrainAction::Stay).map(slot_of).collect();

    say(format_args!("{name}: draining"));
    let request = RebootNode { boot_id: boot_id.clone(), activate, dry_run: false };
    let give_up = async |why: String, exit| {
        output::note(format_args!("{name} was not rebooted: {why}"));
        if activate {
            undo_drain(client, node).await;
        }
        Ok(exit)
    };
    match change(client, node, "drain").await {
        Err(error) if once::is_unknown(&error) => {
            return give_up(format!("{error:#}"), Exit::Halted).await;
        }
        answered => answered?,
    }
    match stop.unless_stopped(until_drained(client, node, &staying, limit)).await {
        Some(Ok(())) => say(format_args!("{name}: rebooting")),
        Some(Err(error)) => return give_up(format!("{error:#}"), Exit::Halted).await,
        None => return give_up("interrupted".into(), Exit::Interrupted).await,
    }
    let mut was_heard = match order(client, node, "reboot", &request).await {
        Ok(was_heard) => was_heard,
        Err(error) => return give_up(format!("{error:#}"), Exit::Halted).await,
    };

    let path = format!("hosts/{}", node.id);
    let has_booted = async || {
        let is_new = peek::<HostStatus>(client, &path).await?.boot_id != boot_id;
        if !is_new && !was_heard {
            match order(client, node, "reboot", &request).await {
                Ok(heard) => was_heard = heard,
                Err(error) if !is_rebooting(client, node).await? => return Some(Err(error)),
                Err(_) => {}
            }
        }
        is_new.then_some(Ok(()))
    };
    match stop.unless_stopped(poll(limit, has_booted)).await {
        Some(Some(Err(error))) => return give_up(format!("{error:#}"), Exit::Halted).await,
        Some(Some(Ok(()))) if activate => {}
        Some(Some(Ok(()))) => say(format_args!(
            "{name}: left drained, as it was before; `meshnode node activate {name}` ends that"
        )),
        Some(None) => {
            output::note(format_args!(
                "{name} is not back after {}; check its console. No further node was changed",
                text::duration(limit)
            ));
            return Ok(Exit::Halted);
        }
        None => return Ok(interrupted(node, "reboot")),
    }
    Ok(Exit::Done)
}

async fn change(client: &Client, node: &NodeView, action: &str) -> Result<()> {
    client.change(&format!("nodes/{}/{action}", node.id), &serde_json::json!({})).await.map(drop)
}

/// It tries for a while, because Ctrl-C also ends the `ssh` that carries the requests.
async fn undo_drain(client: &Client, node: &NodeView) {
    if poll(UNDO_TIMEOUT, async || change(client, node, "activate").await.ok()).await.is_none() {
        let name = &node.name;
        output::note(format_args!(
            "{name} may still be drained; run `meshnode node activate {name}`"
        ));
    }
}

/// `None` if the mesh does not say.
async fn is_rebooting(client: &Client, node: &NodeView) -> Option<bool> {
    let nodes: Vec<NodeView> = peek(client, "nodes").await?;
    Some(nodes.iter().any(|it| it.id == node.id && it.rebooting))
}

/// Waits until the node has only `staying` slots, none of them a primary that can hand over.
async fn until_drained(
    client: &Client,
    node: &NodeView,
    staying: &BTreeSet<Slot>,
    limit: Duration,
) -> Result<()> {
    let (mut progress, mut left) = (Progress::new(false), Vec::new());
    let check = async || {
        let mut tasks: Vec<TaskStatus> = peek(client, &format!("tasks?node={}", node.id)).await?;
        let statuses = drain::statuses_of(client, &tasks).await.ok()?;
        tasks.retain(|it| {
            let slot = (format!("{}/{}", it.project, it.service), it.slot);
            let status = &statuses[&slot.0];
            let can_hand_over = *it.primary == Some(true) && status.replicas > 1;
            let is_handing_over =
                status.replication.as_ref().is_some_and(|it| it.primary.is_none());
            !staying.contains(&slot)
                || can_hand_over
                || is_handing_over
                || status.schedule.is_some()
        });
        let steps: Vec<DrainStep> = peek(client, &format!("drains/{}", node.id)).await?;
        let jobs = steps.iter().filter(|it| it.action == DrainAction::Finish).map(slot_of);
        let slots = tasks.iter().map(|it| (format!("{}/{}", it.project, it.service), it.slot));
        left = Vec::from_iter(BTreeSet::from_iter(slots.chain(jobs)));
        if left.is_empty() {
            return Some(Ok(()));
        }
        progress
            .show(&node.name, format!("{}: waiting for {} to leave", node.name, describe(&left)));
        // A database's other copies are stuck by design, as they stay with their data.
        let is_leaving =
            |name: &String| left.iter().any(|it| it.0 == *name && !staying.contains(it));
        let mut leaving = statuses.iter().filter(|(name, _)| is_leaving(name));
        let has_pinned_slot = |name: &String| staying.iter().any(|it| it.0 == *name);
        let stuck = leaving.find_map(|(name, it)| {
            Some((name, it.stuck.as_ref().filter(|_| !has_pinned_slot(name))?))
        });
        stuck.map(|(name, why)| Err(anyhow::anyhow!("{name} cannot leave it: {why}")))
    };
    let drained = poll(limit, check).await;
    drained.unwrap_or_else(|| {
        Err(anyhow::anyhow!("after {}, it still runs {}", text::duration(limit), describe(&left)))
    })
}

fn describe(slots: &[Slot]) -> String {
    text::list(slots.iter().map(|(service, slot)| format!("{service}.{slot}")))
}
