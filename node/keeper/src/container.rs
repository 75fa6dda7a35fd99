//! One run of a container task. A thread talks to the engine, so the keeper never waits for it.

use std::{
    convert::Infallible,
    io::{PipeWriter, Write},
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::Result;
use bollard::{
    container::{AttachContainerResults, LogOutput},
    errors::Error,
    models::ContainerState,
    query_parameters::{AttachContainerOptions, KillContainerOptions},
};
use futures::StreamExt;
use mesh_core::model::{Exit, LifecycleHook};
use mesh_engine::{Engine, RETRY_PAUSE, Unreachable, explain, found};
use mesh_wire::{keeper::EngineAddress, session::Output};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    sync::watch,
    time::{sleep, timeout},
};

use crate::{engine::pidfd::PidFd, event::Event, session::Session};

/// How long the engine has to give the status of a container that is known to have ended.
const STATUS_TIMEOUT: Duration = Duration::from_secs(10);
const LAST_OUTPUT_TIMEOUT: Duration = Duration::from_secs(1);
/// A hook also fails when its container exits, and the engine may report the hook first.
const OWN_EXIT_TIMEOUT: Duration = Duration::from_millis(500);

pub struct Container {
    messages: mpsc::Receiver<Message>,
    /// Lets the keeper stop, and so fence, the container even while the engine hangs.
    process: Option<Arc<PidFd>>,
    /// The latest signal that the engine is to deliver.
    signal: watch::Sender<Option<String>>,
    hook: watch::Sender<WantedHook>,
    was_asked: bool,
}

/// The hook that should be running, and a counter of its changes.
type WantedHook = (Option<LifecycleHook>, u32);

enum Message {
    Run(Event, Option<Arc<PidFd>>),
    /// Carries the counter of its [`WantedHook`].
    Hook(Event, u32),
}

struct Monitor {
    engine: Engine,
    id: String,
    pipes: [PipeWriter; 2],
    messages: mpsc::Sender<Message>,
    signal: watch::Receiver<Option<String>>,
    hook: watch::Receiver<WantedHook>,
}

impl Container {
    pub fn start(
        engine: &EngineAddress,
        id: &str,
        pipes: [PipeWriter; 2],
    ) -> std::io::Result<Self> {
        let (sender, messages) = mpsc::channel();
        let (signal, hook) = (watch::Sender::new(None), watch::Sender::new((None, 0)));
        let monitor = Monitor {
            engine: Engine::at(engine),
            id: id.into(),
            pipes,
            messages: sender,
            signal: signal.subscribe(),
            hook: hook.subscribe(),
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().spawn(move || runtime.block_on(monitor.run()))?;
        Ok(Self { messages, process: None, signal, hook, was_asked: false })
    }

    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            match self.messages.try_recv().ok()? {
                Message::Run(event, process) => {
                    self.process = process;
                    return Some(event);
                }
                Message::Hook(event, count) if count == self.hook.borrow().1 => return Some(event),
                Message::Hook(..) => {}
            }
        }
    }

    pub fn start_hook(&self, hook: LifecycleHook) {
        self.hook.send_modify(|wanted| *wanted = (Some(hook), wanted.1 + 1));
    }

    pub fn end_hook(&self) {
        self.hook.send_if_modified(|(hook, count)| hook.take().inspect(|_| *count += 1).is_some());
    }

    pub fn ask_to_stop(&mut self, signal: &str) {
        if !std::mem::replace(&mut self.was_asked, true) {
            self.send(signal);
        }
    }

    pub fn kill(&self) {
        self.send("SIGKILL");
    }

    fn send(&self, signal: &str) {
        if !self.process.as_ref().is_some_and(|process| process.signal(signal)) {
            self.signal
                .send_if_modified(|held| held.replace(signal.into()).as_deref() != Some(signal));
        }
    }
}

impl Monitor {
    fn notify(&self, event: Event, process: Option<Arc<PidFd>>) {
        self.send(Message::Run(event, process));
    }

    fn send(&self, message: Message) {
        let _ = self.messages.send(message);
        // The keeper's loop already wakes on SIGCHLD, so containers use that too.
        let _ = kill(Pid::this(), Signal::SIGCHLD);
    }

    async fn run(self) {
        let (attached, state) = match self.start().await {
            Ok(started) => started,
            Err(error) => return self.notify(Event::NotStarted(format!("{error:#}")), None),
        };
        let pid = state.pid.unwrap_or(0);
        let process = PidFd::find(&self.id, pid).map(Arc::new);
        self.notify(Event::Started { pid: pid as u32 }, process.clone());

        let is_over = watch::Sender::new(false);
        let ending = async {
            let without_status = async {
                match &process {
                    Some(process) => process.exit().await,
                    None => std::future::pending().await,
                }
                sleep(STATUS_TIMEOUT).await;
            };
            let exit = tokio::select! {
                exit = self.exit() => exit,
                () = without_status => Exit::Unknown,
                never = self.deliver_signals() => match never {},
                never = self.run_hooks() => match never {},
            };
            is_over.send_replace(true);
            exit
        };
        let mut copying = std::pin::pin!(self.copy_output(attached, is_over.subscribe()));
        let exit = tokio::select! {
            biased;
            exit = ending => exit,
            () = &mut copying => unreachable!("it returns only once the run is over"),
        };
        let _ = timeout(LAST_OUTPUT_TIMEOUT, copying).await;
        self.notify(Event::Ended(exit), None);
    }

    async fn start(&self) -> Result<(AttachContainerResults, ContainerState)> {
        // Before the start, so that no line is missed.
        let attached = self.attach().await.map_err(explain)?;
        let started = async { self.engine.connect().await?.start_container(&self.id, None).await };
        match started.await.map_err(explain) {
            // The container may have started anyway, and must not run unwatched.
            Err(error) if error.is::<Unreachable>() => match self.state().await {
                state if state.running == Some(true) => Ok((attached, state)),
                _ => Err(error),
            },
            Err(error) => Err(error),
            Ok(()) => Ok((attached, self.state().await)),
        }
    }

    async fn attach(&self) -> Result<AttachContainerResults, Error> {
        let options = AttachContainerOptions {
            stream: true,
            stdout: true,
            stderr: true,
            ..Default::default()
        };
        self.engine.connect().await?.attach_container(&self.id, Some(options)).await
    }

    /// Returns the default state if someone has removed the container.
    async fn state(&self) -> ContainerState {
        loop {
            match found(self.engine.reach().await.inspect_container(&self.id, None).await) {
                Ok(container) => return container.and_then(|it| it.state).unwrap_or_default(),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    async fn exit(&self) -> Exit {
        loop {
            // This also returns if the engine restarts, so check the state afterwards.
            self.engine.reach().await.wait_container(&self.id, None).next().await;
            match self.state().await {
                ContainerState { running: Some(true), .. } => sleep(RETRY_PAUSE).await,
                ContainerState { oom_killed: Some(true), exit_code: Some(1..), .. } => {
                    return Exit::OutOfMemory;
                }
                ContainerState { exit_code, .. } => {
                    return exit_code.map_or(Exit::Unknown, |code| Exit::Code(code as i32));
                }
            }
        }
    }

    async fn deliver_signals(&self) -> Infallible {
        let mut signals = self.signal.clone();
        loop {
            let wanted = signals.borrow_and_update().clone();
            let deliver = async {
                while let Some(signal) = wanted.clone() {
                    let docker = self.engine.reach().await;
                    let sent = docker
                        .kill_container(&self.id, Some(KillContainerOptions { signal }))
                        .await;
                    if !sent.is_err_and(|error| explain(error).is::<Unreachable>()) {
                        break;
                    }
                    sleep(RETRY_PAUSE).await;
                }
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = deliver => {}
                Ok(()) = signals.changed() => {}
            }
        }
    }

    async fn run_hooks(&self) -> Infallible {
        let mut hooks = self.hook.clone();
        loop {
            let (hook, count) = hooks.borrow_and_update().clone();
            let run = async {
                if let Some(hook) = hook {
                    let event = self.run_hook(hook).await;
                    if matches!(event, Event::HookEnded(Err(_))) {
                        sleep(OWN_EXIT_TIMEOUT).await;
                    }
                    self.send(Message::Hook(event, count));
                }
                std::future::pending::<()>().await;
            };
            tokio::select! {
                () = run => {}
                Ok(()) = hooks.changed() => {}
            }
        }
    }

    async fn run_hook(&self, hook: LifecycleHook) -> Event {
        let mut output = match Session::of_hook(&self.engine, &self.id, hook).await {
            Ok(session) => session.output,
            Err(error) => return Event::HookEnded(Err(error.context("failed"))),
        };
        let [mut stdout, mut stderr] = self.pipes.each_ref();
        loop {
            let _ = match output.recv().await.unwrap_or(Output::Exit(Exit::Unknown)) {
                Output::Stdout(bytes) => stdout.write_all(&bytes),
                Output::Stderr(bytes) => stderr.write_all(&bytes),
                Output::Exit(exit) => return Event::hook_exited(exit),
            };
        }
    }

    /// Reattaches whenever the engine has restarted.
    async fn copy_output(
        &self,
        attached: AttachContainerResults,
        mut is_over: watch::Receiver<bool>,
    ) {
        let mut attached = Some(attached);
        loop {
            while let Some(Ok(output)) = async { attached.as_mut()?.output.next().await }.await {
                let mut pipe = &self.pipes[usize::from(matches!(output, LogOutput::StdErr { .. }))];
                let _ = pipe.write_all(output.as_ref());
            }
            if timeout(RETRY_PAUSE, is_over.wait_for(|it| *it)).await.is_ok() {
                return;
            }
            attached = self.attach().await.ok();
        }
    }
}
