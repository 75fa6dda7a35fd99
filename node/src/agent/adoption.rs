//! Finding the tasks that outlived the last daemon. No answer is never taken for no task.

use std::{io::ErrorKind, net::IpAddr, sync::Arc, time::Duration};

use futures::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use mesh_core::{
    agent::{Process, Runner},
    codec,
    ids::TaskId,
    model::Endpoint,
};
use mesh_keeper::{
    client::Connection,
    discovery::KeeperProcess,
    engine::{self, containers},
};
use mesh_wire::keeper::{DesiredState, Workload};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{one_off, prepare::Host};

/// How long the daemon's start waits for a keeper. A later answer is as good.
const GREETING_TIMEOUT: Duration = Duration::from_secs(2);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct FoundTask {
    pub runner: Runner,
    pub process: Process,
    /// Without its memo, which is `runner`.
    pub desired: DesiredState,
    pub keeper: Connection,
}

pub struct Search {
    pub found: Vec<FoundTask>,
    /// Each with the reason, which completes "the task is …".
    pub unreachable: Vec<(TaskId, String)>,
    /// What becomes of those: each is found, or is gone.
    pub late: FuturesUnordered<LocalBoxFuture<'static, (TaskId, Option<FoundTask>)>>,
}

/// `is_repaired` if the catalog that they were assigned from has been replaced by another.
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
        let why = match process {
            Some(KeeperProcess { pid, .. }) => format!(
                "perhaps still running, and so not started again: its keeper (process {pid}) gives no \
                 answer that this meshnode can read; if that lasts, end that process"
            ),
            None => "perhaps still running, and so not started again: its keeper or its container \
                     engine does not answer"
                .into(),
        };
        tracing::warn!("task {task} is {why}");
        (task, why)
    };
    Search { found, unreachable: open.into_iter().map(explain).collect(), late }
}

/// Returns only once it is sure.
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
                        // It ended with no daemon there to end the commands beside it.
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

/// The host may have got another address since the task started.
fn follow_host(Runner { assignment, findings, .. }: &mut Runner, address: IpAddr) {
    let template = &assignment.template;
    if let Some(endpoint) = &mut findings.endpoint
        && (template.container().is_none() || template.is_on_host_network())
    {
        endpoint.address = Endpoint::address_on_host(address);
    }
}

/// So that the replicas of a service do not each hold a copy.
fn share_template(host: &Host, Runner { assignment, .. }: &mut Runner) {
    let catalog = host.replica.catalog();
    let revision = catalog
        .services
        .get(&assignment.service)
        .and_then(|it| it.revisions.get(&assignment.revision));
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
    // A stored catalog may lack its last changes until a leader has confirmed them.
    if find().is_none() {
        let _ = host.replica.registered.subscribe().wait_for(|it| *it).await;
    }
    let Some(name) = find().flatten() else { return };
    let remove = async || containers::remove(&host.engine.connect().await?, &name).await;
    // An engine that is down says so at once. One that hangs, or answers with an error, may run it.
    let is_down = async || {
        matches!(timeout(ENGINE_TIMEOUT, host.engine.ping(ENGINE_TIMEOUT * 2)).await, Ok(Err(_)))
    };
    while !matches!(timeout(ENGINE_TIMEOUT, remove()).await, Ok(Ok(()))) && !is_down().await {
        sleep(engine::RETRY_PAUSE).await;
    }
}
