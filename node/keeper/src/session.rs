//! A command attached to a caller: either beside a task, or a one-off task itself.

pub mod stop;

use std::{
    os::{fd::OwnedFd, unix::process::ExitStatusExt},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use bollard::{
    Docker,
    container::LogOutput,
    exec::StartExecResults,
    models::ExecConfig,
    query_parameters::{AttachContainerOptions, ResizeContainerTTYOptions, ResizeExecOptions},
};
use futures::{Stream, StreamExt};
use mesh_core::model::{Exit, LifecycleHook};
use mesh_engine::{Engine, RETRY_PAUSE, explain, is_bad_request};
use mesh_wire::{
    keeper::{Program, Workload},
    session::{Input, Invocation, Output, Size},
};
use nix::{
    fcntl::{FcntlArg, FdFlag, OFlag, fcntl},
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use rustix::termios::{Winsize, tcsetwinsize};
use serde_bytes::ByteBuf;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::unix::pipe,
    sync::{mpsc, oneshot},
    time::{sleep, timeout},
};

use crate::{engine::pidfd::kill_exec, spawn};

const CHUNK_BYTES: usize = 64 << 10;
/// For pipes that something outside the process group still holds.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
const EXEC_START_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_PAUSE: Duration = Duration::from_millis(10);

/// Dropping `output` ends the command.
pub struct Session {
    pub input: mpsc::Sender<Input>,
    pub output: mpsc::Receiver<Output>,
}

/// The command's side of a [`Session`].
pub struct Ends {
    pub input: mpsc::Receiver<Input>,
    pub output: mpsc::Sender<Output>,
}

type Reader = Box<dyn AsyncRead + Send + Unpin>;
type Writer = Box<dyn AsyncWrite + Send + Unpin>;

impl Session {
    pub fn new() -> (Self, Ends) {
        let ((input, inputs), (outputs, output)) = (mpsc::channel(1), mpsc::channel(4));
        (Self { input, output }, Ends { input: inputs, output: outputs })
    }

    pub async fn start(workload: &Workload, invocation: Invocation) -> Result<Self> {
        let (session, ends) = Self::new();
        match workload {
            Workload::Process(program) => on_host(program, invocation, None, ends)?,
            Workload::Container { engine, id } => {
                in_container(&Engine::at(engine), id, invocation, ExecConfig::default(), ends)
                    .await?
            }
        }
        Ok(session)
    }

    /// Starts the workload itself. A container outlasts its session, until it is removed.
    pub async fn of_one_off(
        workload: &Workload,
        invocation: Invocation,
        stop: stop::Stop,
    ) -> Result<Self> {
        let (session, ends) = Self::new();
        match workload {
            Workload::Process(program) => {
                let invocation = Invocation { command: program.argv.clone(), ..invocation };
                on_host(program, invocation, Some(stop), ends)?;
            }
            Workload::Container { engine, id } => {
                as_container(&Engine::at(engine), id.clone(), invocation.terminal, ends).await?;
                stop.watch_container(Engine::at(engine), id.clone(), session.input.clone());
            }
        }
        Ok(session)
    }

    pub(crate) async fn of_hook(engine: &Engine, id: &str, hook: LifecycleHook) -> Result<Self> {
        let LifecycleHook { command, user, privileged, working_dir, environment } = hook;
        let config =
            ExecConfig { user, working_dir, privileged: Some(privileged), ..ExecConfig::default() };
        let (session, ends) = Self::new();
        in_container(engine, id, Invocation { command, environment, terminal: None }, config, ends)
            .await?;
        Ok(session)
    }
}

/// Kills the command's process group when dropped.
struct Group(Pid);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(self.0, Signal::SIGKILL);
    }
}

fn on_host(
    program: &Program,
    invocation: Invocation,
    stop: Option<stop::Stop>,
    ends: Ends,
) -> Result<()> {
    let command = spawn::command(program, &invocation.command, invocation.terminal.is_some());
    let mut command = tokio::process::Command::from(command);
    command.envs(invocation.environment);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let terminal = invocation.terminal.map(|size| open_terminal(&mut command, size)).transpose()?;
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot start `{}`", command.as_std().get_program().display()))?;
    let group = child.id().map(|pid| Group(Pid::from_raw(pid as i32)));
    let (stdin, stdout): (Option<Writer>, Option<Reader>) = match &terminal {
        Some(master) => (
            Some(Box::new(pipe::Sender::from_owned_fd_unchecked(master.try_clone()?)?)),
            Some(Box::new(pipe::Receiver::from_owned_fd_unchecked(master.try_clone()?)?)),
        ),
        None => (
            child.stdin.take().map(|it| Box::new(it) as _),
            child.stdout.take().map(|it| Box::new(it) as _),
        ),
    };
    let stderr = child.stderr.take().map(|it| Box::new(it) as Reader);
    let Ends { input, output } = ends;
    tokio::spawn(async move {
        let has_ended = tokio::sync::watch::Sender::new(false);
        let waiting = async {
            let resize = |size| {
                terminal.iter().for_each(|master| resize(master, size));
                std::future::ready(())
            };
            let status = tokio::select! {
                status = stop::wait(&mut child, stop) => status.ok(),
                () = feed(input, stdin, resize) => None,
            };
            drop(group);
            has_ended.send_replace(true);
            status.and_then(|it| it.code().map(Exit::Code).or(it.signal().map(Exit::Signal)))
        };
        let forward = async |reader: Option<Reader>, wrap: fn(ByteBuf) -> Output| {
            let (mut reader, mut has_ended) = (reader?, has_ended.subscribe());
            loop {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES);
                let has_gone_quiet = async {
                    let _ = has_ended.wait_for(|it| *it).await;
                    sleep(DRAIN_TIMEOUT).await;
                };
                tokio::select! {
                    read = reader.read_buf(&mut chunk) => read.ok().filter(|count| *count > 0)?,
                    () = has_gone_quiet => return None::<()>,
                };
                output.send(wrap(chunk.into())).await.ok()?;
            }
        };
        let running = async {
            tokio::join!(waiting, forward(stdout, Output::Stdout), forward(stderr, Output::Stderr))
                .0
        };
        tokio::select! {
            exit = running => drop(output.send(Output::Exit(exit.unwrap_or(Exit::Unknown))).await),
            () = output.closed() => {}
        }
    });
    Ok(())
}

/// Returns the terminal's master side.
fn open_terminal(command: &mut tokio::process::Command, size: Size) -> Result<OwnedFd> {
    let nix::pty::OpenptyResult { master, slave } = nix::pty::openpty(None, None)?;
    fcntl(&master, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
    fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    resize(&master, size);
    command.stdin(slave.try_clone()?).stdout(slave.try_clone()?).stderr(slave.try_clone()?);
    Ok(master)
}

fn resize(terminal: &OwnedFd, size: Size) {
    let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
    let _ = tcsetwinsize(terminal, size);
}

/// Never returns: a command may well go on after its input has ended.
async fn feed<F: Future<Output = ()>>(
    mut input: mpsc::Receiver<Input>,
    mut stdin: Option<Writer>,
    resize: impl Fn(Size) -> F,
) {
    loop {
        match (input.recv().await, &mut stdin) {
            (Some(Input::Bytes(bytes)), Some(stdin)) => _ = stdin.write_all(&bytes).await,
            (Some(Input::Bytes(_)), None) => {}
            (Some(Input::Resize(size)), _) => resize(size).await,
            (Some(Input::End) | None, _) => break,
        }
    }
    if let Some(mut stdin) = stdin.take() {
        let _ = stdin.shutdown().await;
    }
    std::future::pending().await
}

async fn in_container(
    engine: &Engine,
    id: &str,
    invocation: Invocation,
    config: ExecConfig,
    ends: Ends,
) -> Result<()> {
    let Invocation { command, environment, terminal } = invocation;
    let config = ExecConfig {
        cmd: Some(command),
        env: Some(environment.iter().map(|(name, value)| format!("{name}={value}")).collect()),
        tty: Some(terminal.is_some()),
        attach_stdin: Some(true),
        attach_stdout: Some(true),
        attach_stderr: Some(true),
        ..config
    };
    let (mut docker, id) = (engine.connect().await.map_err(explain)?, id.to_owned());
    let mut created = docker.create_exec(&id, config.clone()).await;
    if created.as_ref().is_err_and(is_bad_request) {
        docker = engine.negotiate().await.map_err(explain)?;
        created = docker.create_exec(&id, config).await;
    }
    let exec = created.map_err(explain)?.id;
    let options = bollard::exec::StartExecOptions {
        detach: false,
        tty: terminal.is_some(),
        output_capacity: Some(CHUNK_BYTES),
    };
    let (Ends { input, output }, (started, has_started)) = (ends, oneshot::channel());
    // Spawn the start too, because the engine completes it even if our caller gives up.
    tokio::spawn(async move {
        let (frames, stdin) = match docker.start_exec(&exec, Some(options)).await {
            Ok(StartExecResults::Attached { output, input }) => (output, input),
            Ok(_) => {
                let error = anyhow!("the container engine did not attach to the command");
                return drop(started.send(Err(error)));
            }
            Err(error) => return drop(started.send(Err(explain(error)))),
        };
        let _ = started.send(Ok(()));
        let (docker, exec) = (&docker, &exec);
        let resize = |size: Size| async move {
            let options = ResizeExecOptions { h: size.rows.into(), w: size.columns.into() };
            let _ = docker.resize_exec(exec, options).await;
        };
        let running = async {
            futures::future::OptionFuture::from(terminal.map(resize)).await;
            forward_frames(frames, &output).await;
            loop {
                match docker.inspect_exec(exec).await {
                    Ok(state) if state.running == Some(true) => sleep(POLL_PAUSE).await,
                    state => break state.ok().and_then(|it| it.exit_code),
                }
            }
        };
        tokio::select! {
            code = running => send_exit(&output, code).await,
            () = feed(input, Some(Box::new(stdin)), resize) => {}
            // The Docker API cannot kill an exec.
            () = output.closed() => {
                if let Ok(Some(pid)) = timeout(EXEC_START_TIMEOUT, pid_of(docker, exec)).await {
                    kill_exec(&id, pid).await;
                }
            }
        }
    });
    has_started.await?
}

/// `None` if the command has ended. The engine attaches before the command has a process.
async fn pid_of(docker: &Docker, exec: &str) -> Option<i64> {
    loop {
        let state = docker.inspect_exec(exec).await.ok()?;
        match (state.running, state.pid, state.exit_code) {
            (Some(true), Some(pid @ 1..), _) => return Some(pid),
            (Some(false), _, Some(_)) => return None,
            _ => sleep(POLL_PAUSE).await,
        }
    }
}

async fn send_exit(output: &mpsc::Sender<Output>, code: Option<i64>) {
    let exit = code.map_or(Exit::Unknown, |it| Exit::Code(it as i32));
    let _ = output.send(Output::Exit(exit)).await;
}

async fn forward_frames(
    frames: impl Stream<Item = Result<LogOutput, bollard::errors::Error>>,
    output: &mpsc::Sender<Output>,
) {
    let mut frames = std::pin::pin!(frames);
    while let Some(Ok(frame)) = frames.next().await {
        let wrap =
            if matches!(frame, LogOutput::StdErr { .. }) { Output::Stderr } else { Output::Stdout };
        let _ = output.send(wrap(frame.as_ref().to_vec().into())).await;
    }
}

async fn as_container(
    engine: &Engine,
    id: String,
    terminal: Option<Size>,
    ends: Ends,
) -> Result<()> {
    let docker = engine.connect().await.map_err(explain)?;
    let options = AttachContainerOptions {
        stream: true,
        stdin: true,
        stdout: true,
        stderr: true,
        ..Default::default()
    };
    let attached = docker.attach_container(&id, Some(options)).await.map_err(explain)?;
    docker.start_container(&id, None).await.map_err(explain)?;
    let Ends { input, output } = ends;
    tokio::spawn(async move {
        let (docker, id) = (&docker, &id);
        let resize = |size: Size| async move {
            let options = ResizeContainerTTYOptions { h: size.rows.into(), w: size.columns.into() };
            let _ = docker.resize_container_tty(id, options).await;
        };
        let running = async {
            futures::future::OptionFuture::from(terminal.map(resize)).await;
            forward_frames(attached.output, &output).await;
            loop {
                docker.wait_container(id, None).next().await;
                match docker.inspect_container(id, None).await.ok().and_then(|it| it.state) {
                    Some(state) if state.running == Some(true) => sleep(RETRY_PAUSE).await,
                    state => break state.and_then(|it| it.exit_code),
                }
            }
        };
        tokio::select! {
            code = running => send_exit(&output, code).await,
            () = feed(input, Some(Box::new(attached.input)), resize) => {}
            () = output.closed() => {}
        }
    });
    Ok(())
}
