//! Asking systemd, through `systemctl`.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use tokio::process::Command;

pub async fn systemctl(arguments: &[&str]) -> Result<String> {
    let mut command = Command::new("systemctl");
    let output = command.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output().await;
    let output = output.context("cannot run systemctl")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", arguments.join(" "), said.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

/// `None` while the unit has no main process.
pub async fn main_pid(unit: &str) -> Option<u32> {
    let pid = systemctl(&["show", "--property=MainPID", "--value", unit]).await.ok()?;
    pid.parse().ok().filter(|it| *it > 0)
}

/// The system unit whose main process this is. A process that was merely started from within a
/// unit, such as from an SSH session or a CI job, has none.
pub async fn own_unit() -> Option<String> {
    let cgroups = Process::myself().and_then(|it| it.cgroups()).ok()?.0;
    let mut names = cgroups.iter().flat_map(|it| it.pathname.rsplit('/'));
    let unit = names.find(|it| it.ends_with(".service"))?;
    (main_pid(unit).await? == std::process::id()).then(|| unit.into())
}

pub async fn is_enabled(unit: &str) -> bool {
    systemctl(&["is-enabled", unit]).await.is_ok()
}

pub async fn is_host_shutting_down() -> bool {
    let state = || systemctl(&["show", "--property=SystemState", "--value"]);
    std::env::var_os("INVOCATION_ID").is_some() && state().await.is_ok_and(|it| it == "stopping")
}
