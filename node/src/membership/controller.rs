//! The membership controller. On the leader, it records lost nodes and keeps Raft's members and
//! voters in step with the catalog, as [`mesh_core::membership`] decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::{OptionFuture, join_all};
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand, state::can_be_forgotten},
    ids::NodeId,
    membership::{FailureDetector, LastQuorum, Observations, Probe, batching_delay, choose_voters},
};
use mesh_os::clock;
use openraft::{ChangeMembers, EmptyNode};
use tokio::{runtime::Handle, task::JoinSet, time::timeout};

use super::outages;
use crate::{
    catalog::{Replica, Timing},
    net::{Alive, Net},
};

/// How far behind the leader a node may be, in entries, and still be promoted.
const CAUGHT_UP_WITHIN: u64 = 16;
const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// `is_behind` means that another node was seen to have a longer log. `since_quorum` is how long
/// ago this node's last daemon saw a quorum.
pub fn start(
    runtime: &Handle,
    replica: &Arc<Replica>,
    net: &Arc<Net>,
    alive: &Alive,
    is_behind: bool,
    since_quorum: Duration,
) {
    let me = net.me;
    runtime.spawn(detect_failures(replica.clone(), net.clone(), alive.clone(), since_quorum));
    runtime.spawn(keep_members(replica.clone(), me));
    let (replica, alive) = (replica.clone(), alive.clone());
    runtime.spawn(async move {
        if is_behind {
            let_others_campaign(&replica).await;
        }
        campaign_only_with_majority(replica, me, alive).await;
    });
}

/// Nodes restored from old copies could elect each other, and undo what the others confirmed.
async fn let_others_campaign(replica: &Replica) {
    let Timing { heartbeat, election_max } = replica.timing;
    let until = clock::monotonic() + election_max * 6;
    while replica.last_beat.lock().is_none() && clock::monotonic() < until {
        tokio::time::sleep(heartbeat).await;
    }
}

async fn detect_failures(
    replica: Arc<Replica>,
    net: Arc<Net>,
    alive: Alive,
    since_quorum: Duration,
) {
    let (timing, me) = (replica.timing, net.me);
    let (mut detector, mut last_review) = (None, clock::monotonic());
    let (mut probes, mut last_quorum) =
        (JoinSet::new(), LastQuorum::at_start(last_review, since_quorum));
    while replica.until_leading().await {
        let (now, mut pause) = (clock::monotonic(), timing.heartbeat / 2);
        let stalled = now.since(std::mem::replace(&mut last_review, now)) > timing.election_max * 2;
        if stalled || !replica.leads_a_quorum() {
            (detector, probes) = (None, JoinSet::new());
        } else {
            let last_beat = replica.last_beat.lock().take();
            if let Some(length) = last_quorum.renew(now, last_beat.map(|(_, at)| at)) {
                tokio::spawn(outages::record(replica.clone(), me, length));
            }
            // After an ordinary election, this node has seen the old leader's whole silence.
            let recent = |(_, at): &(NodeId, _)| now.since(*at) < timing.election_max * 4;
            let detector =
                detector.get_or_insert_with(|| FailureDetector::new(now, last_beat.filter(recent)));
            let (heard, vouched_for) = (replica.heard.lock().clone(), alive.borrow().clone());
            let catalog = replica.catalog();
            let seen = Observations { me, now, heard: &heard, vouched_for: &vouched_for };
            for node in std::iter::from_fn(|| probes.try_join_next()).flatten().flatten() {
                let name = catalog.node_name(node);
                tracing::info!("node {name} refuses connections to its daemon and its gateway");
                detector.note_refusal(node);
            }
            let findings = detector.review(&catalog, &seen);
            for probe in detector.probes(&catalog, &seen) {
                probes.spawn(refusing_node(net.clone(), probe));
            }
            if detector.has_heard_all(&catalog, &seen) {
                pause = timing.heartbeat * 2;
            }
            // An entry written without a quorum could still be committed after a partition heals.
            if !findings.is_empty() && replica.confirmed().await.is_ok() {
                let writes = findings
                    .into_iter()
                    .map(|(node, finding)| replica.write(Command::Node(node, finding)));
                join_all(writes).await;
            }
        }
        tokio::time::sleep(pause).await;
    }
}

async fn refusing_node(net: Arc<Net>, probe: Probe) -> Option<NodeId> {
    for address in [probe.daemon, probe.gateway] {
        timeout(PROBE_TIMEOUT, net.network.is_refused(address)).await.ok().filter(|it| *it)?;
    }
    Some(probe.node)
}

async fn keep_members(replica: Arc<Replica>, me: NodeId) {
    let (mut metrics, mut catalogs) = (replica.metrics.clone(), replica.subscribe());
    while replica.until_leading().await {
        let catalog = catalogs.borrow_and_update().catalog.clone();
        if replica.leads_a_quorum() {
            let acted = if let Some(change) = next_change(&replica, &catalog, me) {
                tracing::debug!("changing Raft's members: {change:?}");
                let changed =
                    timeout(CHANGE_TIMEOUT, replica.raft.change_membership(change, true)).await;
                matches!(changed, Ok(Ok(_)))
            } else if let Some(command) = next_command(&replica, &catalog) {
                replica.write(command).await.is_ok()
            } else {
                false
            };
            if acted {
                continue;
            }
        }
        // The metrics change with every reply to the leader, so batch them in a large mesh.
        let progress = async {
            OptionFuture::from(batching_delay(catalog.nodes.len()).map(tokio::time::sleep)).await;
            metrics.changed().await
        };
        tokio::select! {
            Ok(()) = catalogs.changed() => {}
            Ok(()) = progress => {}
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
        }
    }
}

fn next_change(
    replica: &Replica,
    catalog: &Catalog,
    me: NodeId,
) -> Option<ChangeMembers<NodeId, EmptyNode>> {
    let heard = replica.heard.lock().clone();
    let metrics = replica.metrics.borrow().clone();
    let membership = metrics.membership_config.membership();
    if metrics.last_applied < *metrics.membership_config.log_id() {
        return None;
    }
    let voters = match &membership.get_joint_config()[..] {
        [voters] => voters,
        // A predecessor left a joint change half done.
        joint => return joint.last().cloned().map(ChangeMembers::ReplaceAllVoters),
    };
    // Add all new nodes at once, because each change rebuilds every replication stream.
    let newcomers = catalog.nodes.keys().filter(|id| membership.get_node(id).is_none());
    let newcomers: BTreeMap<_, _> = newcomers.map(|id| (*id, EmptyNode {})).collect();
    if !newcomers.is_empty() {
        return Some(ChangeMembers::AddNodes(newcomers));
    }
    let forgotten: BTreeSet<_> =
        membership.learner_ids().filter(|id| !catalog.nodes.contains_key(id)).collect();
    if !forgotten.is_empty() {
        return Some(ChangeMembers::RemoveNodes(forgotten));
    }
    let (now, last) = (clock::monotonic(), metrics.last_log_index.unwrap_or(0));
    let answers =
        |id: &NodeId| heard.get(id).is_some_and(|at| now.since(*at) < replica.timing.election_max);
    let close = metrics
        .replication
        .iter()
        .flatten()
        .filter(|(_, it)| it.is_some_and(|it| it.index + CAUGHT_UP_WITHIN >= last));
    let caught_up = close.map(|(id, _)| *id).filter(answers).chain([me]).collect();
    let chosen = choose_voters(catalog, voters, &caught_up, me, clock::wall());
    (chosen != *voters).then_some(ChangeMembers::ReplaceAllVoters(chosen))
}

fn next_command(replica: &Replica, catalog: &Catalog) -> Option<Command> {
    let mut leaving = catalog.nodes.values().filter(|node| node.removal.is_some());
    let node = leaving
        .find(|node| !replica.voters().contains(&node.id) && can_be_forgotten(catalog, node))?;
    Some(Command::Node(node.id, NodeCommand::Forget))
}

/// openraft has no pre-vote, so a voter that is cut off would keep raising its term, and depose a
/// healthy leader on its return. So a node campaigns only while gossip shows it a majority.
async fn campaign_only_with_majority(replica: Arc<Replica>, me: NodeId, mut alive: Alive) {
    let mut server = replica.raft.server_metrics();
    loop {
        let configs =
            server.borrow_and_update().membership_config.membership().get_joint_config().clone();
        let support = |voters: &BTreeSet<NodeId>| {
            voters.iter().filter(|id| **id == me || alive.borrow().contains(id)).count()
        };
        replica
            .raft
            .runtime_config()
            .elect(configs.iter().all(|voters| support(voters) * 2 > voters.len()));
        tokio::select! {
            Ok(()) = alive.changed() => {}
            Ok(()) = server.changed() => {}
            else => return,
        }
    }
}
