//! The tasks of `meshnode run` and of verifications. Each is the daemon's own child and has no
//! keeper, because it is of no use once its caller is disconnected.

use std::{collections::BTreeSet, fs, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use mesh_core::{
    agent::Assignment,
    catalog::{Catalog, Command},
    codec,
    ids::{ServiceId, TaskId},
    model::{Exit, Template},
};
use mesh_keeper::{
    cgroup,
    engine::containers,
    session::{Ends, Session, stop},
};

use mesh_wire::{
    keeper::{Launch, Workload},
    peer::OpenOneOff,
    session::{Input, Invocation, Output},
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    host::Host,
    one_off_lease::{LeaseLost, OneOffLease},
    prepare::prepare,
    sessions::Sessions,
    side_commands::{self, Finished},
};

/// A file in a one-off process's directory. It holds the limits, which identify the cgroups.
const MARKER: &str = "one-off";
const CANNOT_START: &str = "the task cannot start";
/// The status that `docker run` uses.
const COULD_NOT_START: Exit = Exit::Code(125);
/// How long a caller has to start a task after it is recorded.
const OPEN_TIMEOUT: Duration = Duration::from_secs(15);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);
/// While a task stops, its output is dropped once its caller has read none for this long.
const READER_TIMEOUT: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_millis(50);

/// Returns the session's id before the task is prepared, which may involve an image pull.
pub async fn open(host: &Arc<Host>, sessions: &Arc<Sessions>, call: OpenOneOff) -> Result<u64> {
    let OpenOneOff { service, task, index, mut invocation } = call;
    let (host, catalog) = (host.clone(), host.replica.reach(index).await);
    let record = catalog.services.get(&service).context("the service has been removed")?;
    let mut assignment =
        Assignment::of_one_off(&catalog, record, task, std::mem::take(&mut invocation.command))
            .context("the task was cancelled before it started")?;
    Arc::make_mut(&mut assignment.template).environment.append(&mut invocation.environment);
    let (session, mut ends) = Session::new();
    let stop = CancellationToken::new();
    let id = sessions.add(session, Some(stop.clone()))?;
    host.one_offs.lock().insert(task);
    tokio::spawn(async move {
        let (output, mut catalogs) = (ends.output.clone(), host.replica.subscribe());
        let is_dropped = |catalog: &Catalog| {
            catalog.services.get(&service).is_none_or(|it| !it.one_offs.contains_key(&task))
        };
        let longest_stop = assignment.template.stop.grace.saturating_add(ENGINE_TIMEOUT);
        let mut was_dropped = false;
        let overdue = async {
            tokio::select! {
                () = stop.cancelled() => {}
                () = output.closed() => {}
                _ = catalogs.wait_for(|it| is_dropped(&it.catalog)) => was_dropped = true,
            }
            stop.cancel();
            sleep(longest_stop).await;
        };
        let mut lease = OneOffLease::new(host.clone(), assignment.clone());
        let running = run(&host, assignment, invocation, Some(&mut lease), &mut ends, &stop);
        let mut result = tokio::select! {
            result = running => result,
            () = overdue => Ok(None),
        };
        if was_dropped {
            result = Err(anyhow!(
                "the task was stopped, because its service was removed or its node was lost"
            ));
        }
        let ending = match &result {
            Ok(Some(exit)) if stop.is_cancelled() => format!("was interrupted, and {exit}"),
            Ok(Some(exit)) => exit.to_string(),
            Ok(None) => "was stopped, because its caller disconnected".into(),
            Err(error) => format!("failed: {error:#}"),
        };
        // Clean up first, so that nothing is left when the command returns.
        if end(&host, &catalog, service, task, ending).await {
            lease.release().await;
        }
        host.one_offs.lock().remove(&task);
        if let Err(error) = &result {
            let message = format!("error: {error:#}\n");
            let _ = output.send(Output::Stderr(message.into_bytes().into())).await;
        }
        let _ = output.send(Output::Exit(result.ok().flatten().unwrap_or(COULD_NOT_START))).await;
    });
    Ok(id)
}

/// Runs a task with no input and no network. It uses none of the service's data and needs no
/// address, so the catalog has no record of it. The next daemon removes it like any orphan.
pub async fn run_offline(host: &Arc<Host>, assignment: Assignment, limit: Duration) -> Finished {
    let ((session, mut ends), stop) = (Session::new(), host.stopping.child_token());
    let (task, template, name) =
        (assignment.task, assignment.template.clone(), containers::name(&assignment));
    host.one_offs.lock().insert(task);
    let _ = session.input.send(Input::End).await;
    let running = async {
        let exit = run(host, assignment, Invocation::default(), None, &mut ends, &stop).await;
        if let Err(error) = &exit {
            let message = format!("{error:#}\n");
            let _ = ends.output.send(Output::Stderr(message.into_bytes().into())).await;
        }
        let _ =
            ends.output.send(Output::Exit(exit.ok().flatten().unwrap_or(COULD_NOT_START))).await;
    };
    let reading = async {
        let finished = side_commands::finish(async { Ok(session) }, limit).await;
        stop.cancel();
        finished
    };
    let ((), finished) = tokio::join!(running, reading);
    remove(host, task, &template, &name).await;
    host.one_offs.lock().remove(&task);
    host.needs_cleanup.notify_one();
    finished
}

/// Stops all one-off tasks gracefully, because they would be killed with the daemon.
pub async fn stop_all(host: &Host, sessions: &Sessions) {
    host.stopping.cancel();
    while !host.one_offs.lock().is_empty() {
        sessions.stop_one_offs();
        sleep(POLL_PAUSE).await;
    }
}

/// Ends the one-off tasks that are recorded for this node but not running: an earlier daemon's, and
/// those whose caller never connected.
pub(super) async fn end_abandoned(host: &Host, generation: u64) {
    let abandoned = |catalog: &Catalog| {
        let running = host.one_offs.lock().clone();
        let all = catalog
            .services
            .values()
            .flat_map(|service| service.one_offs.iter().map(|(task, it)| (service.id, *task, it)));
        let own = all.filter(|(_, task, it)| it.node == host.me && !running.contains(task));
        own.map(|(service, task, it)| (service, task, it.generation != generation))
            .collect::<BTreeSet<_>>()
    };
    host.until_registered().await;
    let mut before = BTreeSet::new();
    loop {
        let catalog = host.replica.catalog();
        let now = abandoned(&catalog);
        let due = now.iter().filter(|it @ (.., is_former)| *is_former || before.contains(*it));
        join_all(
            due.map(|(service, task, _)| {
                end(host, &catalog, *service, *task, "was cut off".into())
            }),
        )
        .await;
        before = now;
        sleep(OPEN_TIMEOUT).await;
    }
}

/// `None` if the task was stopped before it started. Without `lease`, the task is offline.
async fn run(
    host: &Arc<Host>,
    assignment: Assignment,
    invocation: Invocation,
    lease: Option<&mut OneOffLease>,
    ends: &mut Ends,
    wanted: &CancellationToken,
) -> Result<Option<Exit>> {
    let (progress, mut updates) = watch::channel(String::new());
    let report_progress = async {
        // Rate-limited, because a pull reports on every layer.
        while updates.changed().await.is_ok() {
            let line = format!("the task is {}\n", *updates.borrow_and_update());
            let _ = ends.output.send(Output::Stderr(line.into_bytes().into())).await;
            sleep(Duration::from_secs(5)).await;
        }
        std::future::pending().await
    };
    let (task, template) = (assignment.task, assignment.template.clone());
    let name = containers::name(&assignment);
    let preparing = prepare(host.clone(), assignment, invocation.terminal.is_some(), progress);
    let mut prepared = tokio::select! {
        prepared = preparing => prepared.context(CANNOT_START)?,
        never = report_progress => never,
        () = wanted.cancelled() => return Ok(None),
    };

    if let Workload::Process(program) = &mut prepared.launch.workload {
        *program.is_offline = lease.is_none();
    }
    if template.container().is_none() {
        tokio::fs::write(host.data.task(task).join(MARKER), codec::encode(&template.limits))
            .await
            .context(CANNOT_START)?;
    }
    let launch = &prepared.launch;
    let attached = attach(host, launch, invocation, ends, wanted);
    let Some(lease) = lease else { return attached.await.map(Some) };
    let result = lease.cover(&launch.workload, attached).await;
    if result.as_ref().is_err_and(|it| it.is::<LeaseLost>()) {
        let mut at_once = Template::clone(&template);
        at_once.stop.grace = Duration::ZERO;
        remove(host, task, &at_once, &name).await;
    }
    result.map(Some)
}

/// Starts the task, and connects it to its caller until it exits.
async fn attach(
    host: &Host,
    launch: &Launch,
    invocation: Invocation,
    ends: &mut Ends,
    wanted: &CancellationToken,
) -> Result<Exit> {
    let (signal, grace) = (launch.stop_signal.clone(), launch.grace);
    let stop = stop::Stop { wanted: wanted.clone(), signal, grace };
    let started = host.executor.start_one_off(&launch.workload, invocation, stop).await;
    let Session { input, mut output } = started.context(CANNOT_START)?;
    // Keep the input open if the caller disconnects, or truncated input would look complete.
    let feed = async {
        while let Some(next) = ends.input.recv().await {
            let _ = input.send(next).await;
        }
        std::future::pending().await
    };
    let forward = async {
        let mut wait = READER_TIMEOUT;
        loop {
            let bytes = match output.recv().await.unwrap_or(Output::Exit(Exit::Unknown)) {
                Output::Exit(exit) => return exit,
                bytes => bytes,
            };
            // Unread output must not block the task's signal handler.
            let is_unread = async {
                wanted.cancelled().await;
                if !wait.is_zero() {
                    sleep(wait).await;
                }
            };
            wait = tokio::select! {
                biased;
                _ = ends.output.send(bytes) => READER_TIMEOUT,
                () = is_unread => Duration::ZERO,
            };
        }
    };
    tokio::select! {
        exit = forward => Ok(exit),
        never = feed => never,
    }
}

/// Cleans up a task recorded in `catalog`, and returns whether it is gone. The record stays if its
/// container cannot be removed.
async fn end(
    host: &Host,
    catalog: &Catalog,
    service: ServiceId,
    task: TaskId,
    ending: String,
) -> bool {
    let Some((record, one_off)) =
        catalog.services.get(&service).and_then(|it| Some((it, it.one_offs.get(&task)?)))
    else {
        return true;
    };
    let name = containers::name_of(&record.name, one_off.slot, task);
    let is_gone = remove(host, task, record.template(one_off.revision), &name).await;
    if is_gone {
        let _ = host.replica.write(Command::EndOneOff { service, task, ending }).await;
        // A container may still have been in creation when the caller disconnected.
        host.needs_cleanup.notify_one();
    }
    is_gone
}

/// Returns whether nothing is left of the task. `name` is its container's, if it has one.
async fn remove(host: &Host, task: TaskId, template: &Template, name: &str) -> bool {
    if template.container().is_some() {
        // The container is still running if its daemon was killed.
        let (signal, grace) = (template.stop.signal.clone(), template.stop.grace);
        let stopping = async {
            if let Ok(docker) = host.docker().await {
                stop::container(&docker, name, signal, grace).await;
            }
        };
        let _ = timeout(grace.saturating_add(ENGINE_TIMEOUT), stopping).await;
        let remove = async { containers::remove_one_off(&host.docker().await?, name).await };
        if !matches!(timeout(ENGINE_TIMEOUT, remove).await, Ok(Ok(()))) {
            return false;
        }
    }
    kill_processes(host, task).await;
    let _ = tokio::fs::remove_dir_all(host.data.task(task)).await;
    true
}

/// Kills an earlier daemon's one-off processes, whether or not the catalog still has them.
pub(super) async fn kill_former(host: &Host) {
    for task in host.data.task_ids() {
        kill_processes(host, task).await;
    }
}

/// Does nothing unless `task` is a one-off process.
async fn kill_processes(host: &Host, task: TaskId) {
    let Ok(marker) = fs::read(host.data.task(task).join(MARKER)) else { return };
    host.executor.kill_leftovers(task).await;
    let limits = codec::decode(&marker).unwrap_or_default();
    let remove = move || cgroup::remove(&cgroup::create(task, &limits).unwrap_or_default());
    let _ = tokio::task::spawn_blocking(remove).await;
}
