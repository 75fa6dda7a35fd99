//! Short commands run beside a task: health probes, `bind` and `unbind`.

use std::time::Duration;

use mesh_core::{
    model::{Exit, Healthcheck},
    text,
};
use mesh_keeper::{engine::Engine, session::Session};
use mesh_wire::{
    keeper::Workload,
    session::{Invocation, Output},
};

use super::executor::Executor;

/// Of each stream. The rest is read and dropped.
const OUTPUT_BYTES: usize = 16 << 10;
const PROBE_OUTPUT_BYTES: usize = 1024;
/// An engine that takes longer to answer may well be why a probe failed.
const ENGINE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Finished {
    /// Completes "the command …".
    pub failure: Option<String>,
    pub stdout: String,
    pub stderr: String,
}

pub async fn execute(
    executor: &dyn Executor,
    workload: &Workload,
    invocation: Invocation,
    timeout: Duration,
) -> Finished {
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

/// What a failed probe said. While an engine does not answer there is no verdict.
pub async fn probe(
    executor: &dyn Executor,
    workload: &Workload,
    check: &Healthcheck,
) -> Result<(), String> {
    loop {
        let invocation = Invocation { command: check.command.clone(), ..Invocation::default() };
        let Finished { failure, stdout, stderr } =
            execute(executor, workload, invocation, check.timeout).await;
        let Some(failure) = failure else { return Ok(()) };
        if let Workload::Container { engine, .. } = workload
            && let engine = Engine::at(engine)
            && engine.ping(ENGINE_TIMEOUT).await.is_err()
        {
            engine.reach().await;
            continue;
        }
        let said: Vec<_> = [stdout, stderr].into_iter().filter(|text| !text.is_empty()).collect();
        let said = text::clip(&said.join("\n"), PROBE_OUTPUT_BYTES);
        return Err(if said.is_empty() {
            format!("(it {failure})")
        } else {
            format!("{said}\n(it {failure})")
        });
    }
}
