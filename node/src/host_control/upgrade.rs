//! Replacing a node's binary.
//!
//! The daemon only stages the new binary. A helper process, which runs the old one and outlives the
//! restart, installs it, waits for the node to be healthy, and otherwise puts the old one back.

use std::{
    fs::{self, File, Permissions, TryLockError},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use mesh_api::client::Client;
use mesh_core::{ids::Digest, text};
use mesh_os::{
    data_dir::{DataDir, create_private, write_durably},
    this_program,
};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    process::Command,
    time::{Instant, sleep, timeout},
};

use super::systemd::{main_pid, systemctl};

/// How long the new daemon must stay healthy. A crash often comes with its first work.
const STEADY_FOR: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Longer than the wait for another program that uses dpkg.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(140);
const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The files of an upgrade.
pub struct Staging(PathBuf);

impl Staging {
    pub fn of(data: &DataDir) -> Self {
        Self(data.upgrade())
    }

    fn new_program(&self) -> PathBuf {
        self.0.join("new")
    }

    fn old_program(&self) -> PathBuf {
        self.0.join("old")
    }

    fn failure_note(&self) -> PathBuf {
        self.0.join("failure")
    }

    pub fn failure(&self) -> Option<String> {
        fs::read_to_string(self.failure_note()).ok()
    }

    /// `None` during an upgrade, whose helper has inherited the lock.
    pub fn lock(&self) -> Result<Option<File>> {
        create_private(&self.0)?;
        let lock = File::options().create(true).append(true).open(self.0.join("lock"))?;
        match lock.try_lock() {
            Ok(()) => Ok(Some(lock)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    pub async fn begin(&self, lock: File, program: &Path, options: &Options) -> Result<()> {
        let _ = fs::remove_file(self.failure_note());
        for (from, to) in
            [(program, self.new_program()), ("/proc/self/exe".as_ref(), self.old_program())]
        {
            tokio::fs::copy(from, &to)
                .await
                .with_context(|| format!("cannot write {}", to.display()))?;
            fs::set_permissions(to, Permissions::from_mode(0o700))?;
        }
        let Options { data_dir, unit, program, api_socket, patience } = options;
        let mut helper = this_program::helper("finish-upgrade", data_dir);
        helper.arg(unit).args([program, api_socket]).arg(patience.as_secs_f64().to_string());
        helper.env("PATH", PATH).stdin(lock).stderr(Stdio::inherit()).process_group(0);
        helper.spawn().map(drop).context("cannot start the process that installs the binary")
    }
}

/// The helper's arguments.
#[derive(clap::Args)]
pub struct Options {
    pub data_dir: PathBuf,
    pub unit: String,
    /// Where the binary is installed.
    pub program: PathBuf,
    pub api_socket: PathBuf,
    /// How long the new daemon has to become healthy.
    #[arg(value_parser = mesh_cli::flags::duration)]
    pub patience: Duration,
}

/// The helper's work.
pub async fn finish(options: Options) -> Result<()> {
    let staging = Staging::of(&DataDir::at(&options.data_dir)?);
    let (new, old) = (staging.new_program(), staging.old_program());
    let Err(failure) = upgrade(&new, &old, &options).await else {
        [new, old].iter().for_each(|it| _ = fs::remove_file(it));
        return Ok(());
    };
    let _ = fs::remove_file(new);
    let failure = format!("{failure:#}");
    write_durably(&staging.failure_note(), failure.as_bytes())?;
    bail!("the upgrade failed: {failure}")
}

/// Leaves `old` only if the node could not go back to it.
async fn upgrade(new: &Path, old: &Path, options: &Options) -> Result<()> {
    let digest = |path| File::open(path).and_then(Digest::of_stream).ok();
    let upgrading = async {
        let runs = run(Command::new(new).arg("--version")).await;
        runs.context("the new binary does not run on this host")?;
        switch_to(new, options).await
    };
    let Err(error) = upgrading.await else { return Ok(()) };
    let outcome = if digest(&*options.program) == digest(old) {
        "On the node, nothing was changed"
    } else if let Err(also) = switch_to(old, options).await {
        bail!(
            "{error:#}. Going back to the old binary, now at {}, failed too: {also:#}",
            old.display()
        );
    } else {
        "The node is back on its old binary"
    };
    let _ = fs::remove_file(old);
    bail!("{error:#}. {outcome}")
}

/// Has `program` install itself, as only it knows its unit files.
async fn switch_to(program: &Path, options: &Options) -> Result<()> {
    let unit = &options.unit;
    let before = main_pid(unit).await;
    run(Command::new(program).arg("install").arg(&options.program)).await?;
    // A package restarts the daemon by itself, if that was running.
    if main_pid(unit).await.is_none_or(|it| Some(it) == before) {
        systemctl(&["restart", "--no-block", unit]).await?;
    }
    until_healthy(options, before).await.with_context(|| {
        format!(
            "the daemon did not become healthy within {} (see `journalctl -u {unit}` there)",
            text::duration(options.patience)
        )
    })
}

async fn until_healthy(options: &Options, former: Option<u32>) -> Result<()> {
    let (client, deadline) =
        (Client::at(options.api_socket.clone()), Instant::now() + options.patience);
    let mut healthy: Option<(u32, Instant)> = None;
    loop {
        let pid = main_pid(&options.unit).await.filter(|it| Some(*it) != former);
        let answer = timeout(STEADY_FOR, client.read("health")).await.context("it does not answer");
        match (pid, answer.flatten()) {
            (Some(pid), Ok(_)) => {
                healthy.take_if(|(it, _)| *it != pid);
                let (_, since) = *healthy.get_or_insert((pid, Instant::now()));
                if since.elapsed() >= STEADY_FOR {
                    return Ok(());
                }
                ensure!(since < deadline, "it keeps restarting");
            }
            (_, answer) if Instant::now() >= deadline => {
                return Err(answer
                    .err()
                    .filter(|_| pid.is_some())
                    .unwrap_or(anyhow!("it is not running")));
            }
            _ => healthy = None,
        }
        sleep(POLL_INTERVAL).await;
    }
}

async fn run(command: &mut Command) -> Result<()> {
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped()).process_group(0);
    let child = command.spawn()?;
    let group = Pid::from_raw(child.id().context("it has no process id")?.try_into()?);
    let Ok(output) = timeout(COMMAND_TIMEOUT, child.wait_with_output()).await else {
        // With its children, or dpkg could still install a binary that nothing checks.
        let _ = killpg(group, Signal::SIGKILL);
        bail!("it did not end");
    };
    let output = output?;
    let said = text::clip(String::from_utf8_lossy(&output.stderr).trim(), 1024);
    ensure!(output.status.success(), "{said} ({})", output.status);
    Ok(())
}
