//! Commands that run beside a task: health checks, signals, `bind`, `unbind` and `exec`.

use std::time::Duration;

use mesh_core::{
    model::{Exit, Healthcheck},
    text,
};
use mesh_engine::Engine;
use mesh_keeper::session::Session;
use mesh_wire::{
    keeper::Workload,
    session::{Invocation, Output},
};
use tokio::sync::Mutex;

use super::executor::Executor;

/// The limit per stream. The rest is read and dropped.
const OUTPUT_BYTES: usize = 16 << 10;
const PROBE_OUTPUT_BYTES: usize = 1024;
/// An engine that takes longer to answer may be why a probe failed.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

/// Makes sure that the commands beside a process end with it. They are the daemon's children, so
/// the keeper cannot end them, and a survivor could write to a volume after a move's last copy.
#[derive(Default)]
pub struct SideCommands(Mutex<State>);

#[derive(Default)]
struct State {
    /// The latest run that has ended.
    ended_run: u32,
    /// A command has been started since that run ended.
    may_be_running: bool,
}

impl SideCommands {
    /// For an adopted task, beside which the earlier daemon may have left commands.
    pub fn inherited() -> Self {
        Self(Mutex::new(State { ended_run: 0, may_be_running: true }))
    }

    /// Returns `None` if `run` has ended.
    pub async fn start<T>(&self, run: u32, start: impl Future<Output = T>) -> Option<T> {
        let mut state = self.0.lock().await;
        if state.ended_run >= run {
            return None;
        }
        state.may_be_running = true;
        Some(start.await)
    }

    /// Prevents further commands beside `run`, and returns whether any may need to be killed.
    pub async fn close(&self, run: u32) -> bool {
        let mut state = self.0.lock().await;
        state.ended_run = state.ended_run.max(run);
        std::mem::take(&mut state.may_be_running)
    }
}

pub struct Finished {
    /// Completes "the command …".
    pub failure: Option<String>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    /// The end of the output, with those lines of the standard output that are `is_public`.
    pub fn last_lines(&self, is_public: impl Fn(&&str) -> bool) -> String {
        let lines =
            Vec::from_iter(self.stdout.lines().filter(is_public).chain(self.stderr.lines()));
        text::clip(&lines[lines.len().saturating_sub(10)..].join("\n"), 1024)
    }
}

pub async fn run(
    executor: &dyn Executor,
    workload: &Workload,
    command: &[String],
    timeout: Duration,
) -> Finished {
    let invocation = Invocation { command: command.into(), ..Invocation::default() };
    finish(executor.start_session(workload, invocation), timeout).await
}

pub async fn finish(
    start: impl Future<Output = anyhow::Result<Session>>,
    timeout: Duration,
) -> Finished {
    let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
    let running = async {
        let mut output = start.await?.output;
        loop {
            let (kept, bytes) = match output.recv().await.unwrap_or(Output::Exit(Exit::Unknown)) {
                Output::Stdout(bytes) => (&mut stdout, bytes),
                Output::Stderr(bytes) => (&mut stderr, bytes),
                Output::Exit(exit) => return anyhow::Ok(exit),
            };
            kept.extend(bytes.iter().take(OUTPUT_BYTES - kept.len()));
        }
    };
    let failure = match tokio::time::timeout(timeout, running).await {
        Ok(Ok(Exit::Code(0))) => None,
        Ok(Ok(exit)) => Some(exit.to_string()),
        Ok(Err(error)) => Some(format!("failed: {error:#}")),
        Err(_) => Some(format!("timed out after {}", text::duration(timeout))),
    };
    let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    Finished { failure, stdout: lossy(&stdout), stderr: lossy(&stderr) }
}

/// Runs a health check, and returns its output if it failed. Waits out an unreachable engine.
pub async fn probe(
    executor: &dyn Executor,
    workload: &Workload,
    check: &Healthcheck,
) -> Option<String> {
    loop {
        let Finished { failure, stdout, stderr } =
            run(executor, workload, &check.command, check.timeout).await;
        let failure = failure?;
        if await_engine(workload).await {
            continue;
        }
        let output = Vec::from_iter([stdout, stderr].into_iter().filter(|text| !text.is_empty()));
        let output = text::clip(&output.join("\n"), PROBE_OUTPUT_BYTES);
        let separator = if output.is_empty() { "" } else { "\n" };
        return Some(format!("{output}{separator}(the health check {failure})"));
    }
}

/// If the task's container engine is unreachable, waits until it is back and returns true.
pub async fn await_engine(workload: &Workload) -> bool {
    let Workload::Container { engine, .. } = workload else { return false };
    let engine = Engine::at(engine);
    let is_down = engine.ping(ENGINE_TIMEOUT).await.is_err();
    if is_down {
        engine.reach().await;
    }
    is_down
}
