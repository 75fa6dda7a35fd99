//! Finding the tasks that outlived the last daemon. Silence never counts as proof that one is gone.

use std::{io::ErrorKind, net::IpAddr, sync::Arc, time::Duration};

use futures::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use mesh_core::{
    agent::{Process, Runner},
    codec,
    ids::TaskId,
    model::Endpoint,
};
use mesh_keeper::{client::Connection, discovery::KeeperProcess, engine::containers};
use mesh_wire::keeper::{DesiredState, Workload};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{host::Host, one_off};

/// How long startup waits for a keeper. A later answer is still accepted.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct FoundTask {
    pub runner: Runner,
    pub process: Process,
    /// Excludes the memo, which is `runner`.
    pub desired: DesiredState,
    pub keeper: Connection,
}

pub struct Search {
    pub found: Vec<FoundTask>,
    /// Each with the reason, which completes "the task is …".
    pub unreachable: Vec<(TaskId, String)>,
    /// Resolves each unreachable task once it is found, or known to be gone.
    pub late: FuturesUnordered<LocalBoxFuture<'static, (TaskId, Option<FoundTask>)>>,
}

/// `is_repaired` means that the catalog that the tasks were assigned from has been replaced.
pub async fn search(host: &Arc<Host>, address: IpAddr, is_repaired: bool) -> Search {
    one_off::kill_former(host).await;
    let mut open = host.executor.tasks();
    let look_for = |(&task, &process): (&TaskId, &Option<KeeperProcess>)| -> LocalBoxFuture<_> {
        let host = host.clone();
        Box::pin(async move {
            let mut found = find(&host, task, process).await;
            found.iter_mut().for_each(|it| follow_host(&mut it.runner, address));
            found.iter_mut().filter(|_| is_repaired).for_each(|it| it.runner.forget_history());
            (task, found)
        })
    };
    let mut late: FuturesUnordered<_> = open.iter().map(look_for).collect();
    let (deadline, mut found) = (Instant::now() + GREETING_TIMEOUT, Vec::new());
    while let Ok(Some((task, outcome))) = timeout_at(deadline, late.next()).await {
        open.remove(&task);
        found.extend(outcome);
    }
    let explain = |(task, process): (TaskId, Option<KeeperProcess>)| {
        let reason = match process {
            Some(KeeperProcess { pid, .. }) => format!(
                "its keeper (process {pid}) sends no reply that this meshnode can read; if this \
                 continues, kill that process"
            ),
            None => "its keeper or its container engine does not answer".into(),
        };
        let why = format!("possibly still running, so it is not started again: {reason}");
        tracing::warn!("task {task} is {why}");
        (task, why)
    };
    Search { found, unreachable: open.into_iter().map(explain).collect(), late }
}

/// Returns only once the task is found, or is certainly gone.
async fn find(host: &Host, task: TaskId, process: Option<KeeperProcess>) -> Option<FoundTask> {
    loop {
        let mut keeper = match host.executor.reach_keeper(task, process).await {
            Ok(keeper) => keeper,
            // A keeper that exits removes its socket.
            Err(error) if error.kind() == ErrorKind::NotFound && process.is_none() => return None,
            Err(_) => break,
        };
        match keeper.greeting().await {
            Ok((desired, _)) if desired.run == 0 => {
                let _ = keeper.send(&DesiredState { release: true, ..desired }).await;
            }
            Ok((mut desired, process)) => {
                if let Ok(mut runner) = codec::decode(&std::mem::take(&mut desired.memo)) {
                    share_template(host, &mut runner);
                    let workload = desired.launch.as_ref().map(|it| &it.workload);
                    if let (Process::Exited { .. }, Some(Workload::Process(_))) =
                        (&process, workload)
                    {
                        // The task ended while no daemon was there to kill its side commands.
                        host.executor.kill_leftovers(task).await;
                    }
                    return Some(FoundTask { runner, process, desired, keeper });
                }
            }
            Err(_) => {}
        }
        keeper.closed().await;
        sleep(RETRY_PAUSE).await;
    }
    end_orphan(host, task).await;
    None
}

/// The host's address may have changed since the task started.
fn follow_host(Runner { assignment, findings, .. }: &mut Runner, address: IpAddr) {
    let template = &assignment.template;
    if let Some(endpoint) = &mut findings.endpoint
        && (template.container().is_none() || template.is_on_host_network())
    {
        endpoint.address = Endpoint::address_on_host(address);
    }
}

/// Shares the catalog's template, so that a service's replicas do not each hold a copy.
fn share_template(host: &Host, Runner { assignment, .. }: &mut Runner) {
    let catalog = host.replica.catalog();
    let service = catalog.services.get(&assignment.service);
    let revision = service.and_then(|it| it.revisions.get(&assignment.revision));
    if let Some(revision) = revision.filter(|it| it.template == assignment.template) {
        assignment.template = revision.template.clone();
    }
}

/// Ends what is left of a task whose keeper was killed.
async fn end_orphan(host: &Host, task: TaskId) {
    host.executor.kill_leftovers(task).await;
    let find = || {
        host.replica.catalog().services.values().find_map(|service| {
            let record = service.tasks.get(&task)?;
            let container = service.template(record.revision).container();
            Some(container.map(|_| containers::name_of(&service.name, record.slot, task)))
        })
    };
    // A stored catalog may be missing its last changes until a leader has confirmed them.
    if find().is_none() {
        host.until_registered().await;
    }
    let Some(name) = find().flatten() else { return };
    let remove = async || containers::remove(&host.docker().await?, &name).await;
    // A stopped engine fails at once. One that hangs or returns errors may still run the task.
    let is_down = async || {
        matches!(timeout(ENGINE_TIMEOUT, host.engine.ping(ENGINE_TIMEOUT * 2)).await, Ok(Err(_)))
    };
    while !matches!(timeout(ENGINE_TIMEOUT, remove()).await, Ok(Ok(()))) && !is_down().await {
        sleep(mesh_engine::RETRY_PAUSE).await;
    }
}
