//! Stopping a one-off task like any other: its stop signal, then a kill after its grace period.

use std::{io, process::ExitStatus, time::Duration};

use bollard::{Docker, query_parameters::KillContainerOptions};
use mesh_engine::Engine;
use mesh_wire::session::Input;
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use tokio::{
    process::Child,
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

const POLL_PAUSE: Duration = Duration::from_millis(50);

pub struct Stop {
    pub wanted: CancellationToken,
    pub signal: String,
    pub grace: Duration,
}

/// Waits for `child`, which leads a process group, and stops it on request.
pub(super) async fn wait(child: &mut Child, stop: Option<Stop>) -> io::Result<ExitStatus> {
    let Some((stop, pid)) = stop.zip(child.id()) else { return child.wait().await };
    if let Some(status) = stop.wanted.run_until_cancelled(child.wait()).await {
        return status;
    }
    let (main, signal) =
        (Pid::from_raw(pid as i32), stop.signal.parse().unwrap_or(Signal::SIGTERM));
    let asking = async {
        // Signal the main process first, so that it can shut its workers down, and then the rest.
        let _ = kill(main, signal);
        let _ = child.wait().await;
        let _ = killpg(main, signal);
        while killpg(main, None).is_ok() {
            sleep(POLL_PAUSE).await;
        }
    };
    let _ = timeout(stop.grace, asking).await;
    let _ = child.start_kill();
    child.wait().await
}

impl Stop {
    /// Stops the container on request, for as long as the session of `input` lasts.
    pub(super) fn watch_container(self, engine: Engine, id: String, input: mpsc::Sender<Input>) {
        tokio::spawn(async move {
            let stopping = async {
                self.wanted.cancelled().await;
                container(&engine.reach().await, &id, Some(self.signal), self.grace).await;
            };
            tokio::select! {
                () = stopping => {}
                () = input.closed() => {}
            }
        });
    }
}

/// Stops a container, if it is running. `signal` defaults to the image's.
pub async fn container(docker: &Docker, id: &str, signal: Option<String>, grace: Duration) {
    let running = async || {
        let found = docker.inspect_container(id, None).await.ok()?;
        (found.state.as_ref()?.running == Some(true)).then_some(found)
    };
    let send =
        async |signal| _ = docker.kill_container(id, Some(KillContainerOptions { signal })).await;
    let Some(found) = running().await else { return };
    let images = found.config.and_then(|it| it.stop_signal).filter(|it| !it.is_empty());
    send(signal.or(images).unwrap_or("SIGTERM".into())).await;
    let ending = async {
        while running().await.is_some() {
            sleep(POLL_PAUSE).await;
        }
    };
    if timeout(grace, ending).await.is_err() {
        send("SIGKILL".into()).await;
    }
}
