//! Putting a task into the routes, and taking it out without cutting its clients off.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::future::join_all;
use mesh_core::{
    agent::Observation,
    codec::Feature,
    ids::{NodeId, TaskId},
    model::Intent,
    signals::OpenRequests,
};
use mesh_wire::peer::ReadOpenRequests;
use tokio::time::{Instant, sleep, timeout};

use super::{driver_input::DriverInput, host::Host};
use crate::traffic::drain;

/// The minimum drain time for connections that a task accepted at the very end of its drain.
const LAST_DRAIN: Duration = Duration::from_secs(1);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);

pub async fn turn(host: Arc<Host>, input: DriverInput) -> Observation {
    let (DriverInput { assignment, findings, gate: (_, open), pid, .. }, offers) =
        (input, &host.router.offers);
    if open && assignment.template.is_networked() {
        host.router.prepare_for_container().await;
    }
    // A copy that has stopped serving keeps running, and may serve again within moments.
    let pid = pid.filter(|_| assignment.duty.is_none() || assignment.intent == Intent::Stop);
    let (false, Some(pid), Some(endpoint)) = (open, pid, &findings.endpoint) else {
        offers.set(assignment.task, findings.endpoint.filter(|_| open));
        offers.until_spread().await;
        return Observation::Routed { cut_requests: 0 };
    };
    let (scope, began) = (&drain::Scope::of(&assignment.template, endpoint), Instant::now());
    // Connection pools may stay open for the whole drain. If no other task can take new
    // connections, this one keeps taking them meanwhile.
    let (mut lasting, mut time_left) = (BTreeSet::new(), assignment.drain_timeout);
    if assignment.is_last_to_serve(&host.replica.catalog()) {
        let by_request = assignment.ports_served_by_request(endpoint);
        lasting = drain::connections(pid, scope).await;
        lasting.retain(|it| !by_request.contains(&it.port));
        if !lasting.is_empty() {
            let _ =
                timeout(time_left, drain::until_idle(pid, scope, |it| lasting.contains(it))).await;
            time_left = time_left.saturating_sub(began.elapsed()).max(time_left.min(LAST_DRAIN));
        }
    }
    offers.set(assignment.task, None);
    offers.until_spread().await;
    let idle = timeout(time_left, drain::until_idle(pid, scope, |it| !lasting.contains(it))).await;
    let cut_requests = match idle {
        Ok(()) => 0,
        Err(_) => await_requests(&host, assignment.task, began + assignment.drain_limit()).await,
    };
    // An older supervisor could not read the report.
    let is_understood = host.replica.catalog().all_nodes_support(Feature::FrontDoor);
    Observation::Routed { cut_requests: if is_understood { cut_requests } else { 0 } }
}

/// Waits while any gateway's request to `task` makes progress. Returns how many are left open.
async fn await_requests(host: &Host, task: TaskId, deadline: Instant) -> u32 {
    let catalog = host.replica.catalog();
    let able = catalog.nodes.values().filter(|it| it.profile.supports(Feature::FrontDoor));
    let mut open: BTreeMap<NodeId, _> = able.map(|it| (it.id, OpenRequests::default())).collect();
    loop {
        let catalog = host.replica.catalog();
        open.retain(|id, _| catalog.nodes.get(id).is_some_and(|it| !it.is_lost()));
        // A node that does not answer may only be restarting its daemon, so its last answer stands.
        let asking = open.iter_mut().map(async |(node, known)| {
            let answer = host.net.call(*node, ReadOpenRequests { task }, CALL_TIMEOUT).await;
            *known = answer.unwrap_or(*known);
        });
        join_all(asking).await;
        open.retain(|_, it| it.count > 0);
        let OpenRequests { count, is_progressing } = open.values().copied().sum();
        if !is_progressing || Instant::now() >= deadline {
            return count;
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Whether the task has a connection that no gateway knows of, such as from another container.
/// The ports that take HTTP are left out, because gateways keep idle connections to them.
pub async fn has_direct_connections(input: &DriverInput) -> bool {
    let DriverInput { assignment, findings, pid, .. } = input;
    // A primary's replicas are always connected, and cannot be told from its clients.
    if assignment.duty.is_some() {
        return false;
    }
    let (Some(pid), Some(endpoint)) = (pid, &findings.endpoint) else { return false };
    let by_request = assignment.ports_served_by_request(endpoint);
    let all = drain::connections(*pid, &drain::Scope::of(&assignment.template, endpoint)).await;
    all.iter().any(|it| !by_request.contains(&it.port))
}
