//! The I/O for one task: it does what the agent asks, and reports what it sees.

use std::{future::pending, sync::Arc};

use actix::{Message, Recipient};
use futures::future::LocalBoxFuture;
use mesh_core::{
    agent::{Assignment, Observation, Process},
    codec,
    ids::TaskId,
    model::Exit,
};
use mesh_engine::{Engine, RETRY_PAUSE};
use mesh_keeper::{cgroup, client::Connection, engine::containers};
use mesh_wire::keeper::{DesiredState, EngineAddress, KeeperMessage, Workload};
use tokio::{sync::watch, task::spawn_blocking, time::Instant};

use super::{driver_input::DriverInput, gate, host::Host, prepare, recipe, side_commands, volumes};

pub struct Observed(pub TaskId, pub Observation);

impl Message for Observed {
    type Result = ();
}

pub struct Driver {
    pub task: TaskId,
    pub host: Arc<Host>,
    pub agent: Recipient<Observed>,
    pub input: watch::Sender<DriverInput>,
    pub keeper: Option<Connection>,
}

impl Driver {
    /// Runs until the task is freed. `done` is the input that has already been acted on.
    pub async fn run(mut self, mut done: DriverInput) {
        let mut changes = self.input.subscribe();
        changes.mark_changed();
        let is_adopted = self.keeper.is_some();
        // A check or a probe. Either may take long, and the task may be stopped meanwhile.
        let mut check_or_probe: Option<LocalBoxFuture<Observation>> = None;
        let mut routing: Option<LocalBoxFuture<Observation>> = None;
        let mut replication: Option<LocalBoxFuture<Observation>> = None;
        let mut inspection: Option<LocalBoxFuture<Observation>> = None;
        if let Some(Workload::Container { engine, id }) = done.workload() {
            inspection =
                Some(Box::pin(image_volumes(engine.clone(), id.clone(), done.assignment.clone())));
        }
        let (progress, mut progress_updates) = watch::channel(String::new());
        while !done.desired.release {
            tokio::select! {
                _ = changes.changed() => {
                    let wanted = changes.borrow_and_update().clone();
                    if wanted.desired != done.desired || !Arc::ptr_eq(&wanted.memo, &done.memo) {
                        self.send_to_keeper(&wanted, wanted.desired.run > done.desired.run).await;
                    }
                    if wanted.checks > done.checks {
                        check_or_probe = Some(self.check(&wanted, &progress));
                    } else if wanted.probes > done.probes {
                        check_or_probe = Some(Box::pin(probe(self.host.clone(), wanted.clone())));
                    }
                    if wanted.recipe_step != done.recipe_step {
                        let (host, (_, step)) = (self.host.clone(), wanted.recipe_step);
                        replication = Some(Box::pin(recipe::replicate(host, wanted.clone(), step)));
                    }
                    if wanted.gate != done.gate {
                        routing = Some(Box::pin(gate::turn(self.host.clone(), wanted.clone())));
                    }
                    done = wanted;
                }
                process = receive(&mut self.keeper) => match process {
                    Some(process) => self.on_keeper_report(process, &done).await,
                    None => self.reconnect(&done).await,
                },
                Ok(()) = progress_updates.changed() => {
                    let progress = progress_updates.borrow_and_update().clone();
                    self.observe(Observation::Progress(progress)).await;
                }
                observation = finish(&mut check_or_probe) => self.observe(observation).await,
                observation = finish(&mut inspection) => self.observe(observation).await,
                observation = finish(&mut routing) => self.observe(observation).await,
                observation = finish(&mut replication) => self.observe(observation).await,
            }
        }
        drop((check_or_probe, routing, replication, inspection));
        self.host.router.offers.set(self.task, None);
        if let Some(keeper) = self.keeper {
            keeper.closed().await;
        }
        // The container may have this host's former node id, which no cleanup looks for.
        if is_adopted && let Some(Workload::Container { engine, id }) = done.workload() {
            let remove =
                async { containers::remove(&Engine::at(engine).connect().await?, id).await };
            let _ = remove.await;
        }
        // The task's logs stay while the catalog remembers it. Its secrets are deleted now.
        let home = prepare::home(&self.host.data.task(self.task));
        let _ = spawn_blocking(move || {
            if let Some(Workload::Process(program)) = done.workload() {
                cgroup::remove(&program.cgroups);
            }
            std::fs::remove_dir_all(home)
        })
        .await;
    }

    async fn observe(&self, observation: Observation) {
        let _ = self.agent.send(Observed(self.task, observation)).await;
    }

    async fn on_keeper_report(&self, mut process: Process, done: &DriverInput) {
        if let Process::Exited { run, exit, .. } = &mut process
            && *run == done.desired.run
        {
            self.after_exit(done, exit).await;
        }
        self.observe(Observation::Process(process)).await;
    }

    async fn after_exit(&self, done: &DriverInput, exit: &mut Exit) {
        let Some(Workload::Process(program)) = done.workload() else { return };
        if *exit != Exit::Code(0) && cgroup::ran_out_of_memory(&program.cgroups) {
            *exit = Exit::OutOfMemory;
        }
        // Probes are the daemon's children, so the keeper cannot end what they left.
        if done.side_commands.close(done.desired.run).await || done.probes > 0 {
            self.host.executor.kill_leftovers(self.task).await;
        }
    }

    fn check(
        &self,
        wanted: &DriverInput,
        progress: &watch::Sender<String>,
    ) -> LocalBoxFuture<'static, Observation> {
        let (assignment, progress) = (wanted.assignment.clone(), progress.clone());
        let (host, sets_aside) = (self.host.clone(), wanted.sets_aside);
        let preparing = prepare::prepare(self.host.clone(), assignment.clone(), false, progress);
        let (input, agent) = (self.input.clone(), self.agent.clone());
        Box::pin(async move {
            let preparing = async {
                if sets_aside {
                    volumes::set_aside(&host, &assignment).await?;
                }
                preparing.await?.within_bounds()
            };
            let prepared = preparing.await;
            // Report the volumes first, so that no report shows the task running without them.
            if let Ok(Workload::Container { engine, id }) =
                prepared.as_ref().map(|it| it.launch.workload.clone())
            {
                let task = assignment.task;
                let _ =
                    agent.send(Observed(task, image_volumes(engine, id, assignment).await)).await;
            }
            let prepared = prepared.map_err(|error| format!("{error:#}"));
            Observation::Checked(prepared.map(|mut prepared| {
                input.send_modify(|input| {
                    // A restart in place reuses the keeper, which may predate this field.
                    if input.desired.launch.as_ref().is_some_and(|it| !it.has_read_only_files()) {
                        prepared.launch.drop_read_only_files();
                    }
                    input.desired.launch = Some(prepared.launch.into());
                    input.findings = prepared.findings.clone();
                    input.locks = prepared.locks.into();
                });
                prepared.findings
            }))
        })
    }

    async fn send_to_keeper(&mut self, input: &DriverInput, starts: bool) {
        let desired = &input.desired;
        if starts && self.keeper.is_none() {
            match self.host.executor.spawn_keeper(self.task).await {
                Ok(keeper) => self.keeper = Some(keeper),
                Err(error) => {
                    let process =
                        Process::NotStarted { run: desired.run, error: format!("{error:#}") };
                    return self.observe(Observation::Process(process)).await;
                }
            }
        }
        if let Some(keeper) = &mut self.keeper {
            // A broken connection shows on the reading side too.
            let memo = codec::encode(&input.memo).into();
            let _ = keeper.send(&DesiredState { memo, ..desired.clone() }).await;
        }
    }

    /// A keeper also hangs up on a frozen daemon, so only an unreachable one counts as dead.
    async fn reconnect(&mut self, done: &DriverInput) {
        let desired = &done.desired;
        self.keeper = self.host.executor.reach_keeper(self.task, None).await.ok();
        if self.keeper.is_some() {
            return self.send_to_keeper(done, false).await;
        }
        done.side_commands.close(desired.run).await;
        self.host.executor.kill_leftovers(self.task).await;
        if let Some(Workload::Container { engine, id }) = done.workload() {
            while containers::remove(&Engine::at(engine).reach().await, id).await.is_err() {
                tokio::time::sleep(RETRY_PAUSE).await;
            }
        }
        let (run, exit) = (desired.run, Exit::Unknown);
        let process = Process::Exited { run, exit, fenced: false, output: String::new() };
        self.observe(Observation::Process(process)).await;
    }
}

/// Safe to cancel. Returns `None` if the connection is lost.
async fn receive(keeper: &mut Option<Connection>) -> Option<Process> {
    let Some(keeper) = keeper else { return pending().await };
    let (KeeperMessage::Process(process) | KeeperMessage::Greeting(_, process)) =
        keeper.receive().await.ok()?;
    Some(process)
}

/// Waits for an unreachable engine. A container that is gone has no volumes.
async fn image_volumes(engine: EngineAddress, id: String, task: Assignment) -> Observation {
    loop {
        match containers::image_volumes(&Engine::at(&engine).reach().await, &id, &task).await {
            Ok(paths) => return Observation::ImageVolumes(paths),
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}

async fn probe(host: Arc<Host>, input: DriverInput) -> Observation {
    let (Some(workload), Some(check)) = (input.workload(), &input.findings.healthcheck) else {
        return pending().await;
    };
    let task = input.assignment.task;
    let failure = loop {
        host.freezes.until_thawed(task).await;
        let began = Instant::now().into_std();
        let failure = side_commands::probe(&*host.executor, workload, check).await;
        if failure.is_none() || !host.freezes.was_frozen_since(task, began) {
            break failure;
        }
    };
    let (run, passed) = (input.desired.run, failure.is_none());
    Observation::Probed { run, passed, output: failure.unwrap_or_default() }
}

/// Safe to cancel.
async fn finish(work: &mut Option<LocalBoxFuture<'_, Observation>>) -> Observation {
    let Some(future) = work else { return pending().await };
    let observation = future.await;
    *work = None;
    observation
}
