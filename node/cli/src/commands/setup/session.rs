//! Running scripts as root on a host, through one connection of the user's own `ssh`.

use std::{fs::File, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use mesh_core::text;
use tempfile::TempDir;
use tokio::{io::AsyncWriteExt, process::Command};

use crate::remote::SshHost;

const PRELUDE: &str = "set -eu; PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin";

pub struct Session {
    pub host: SshHost,
    /// The host's address that `ssh` has connected to, as the host sees it.
    pub ssh_address: Option<std::net::IpAddr>,
    is_root: bool,
    /// Holds the socket of the shared connection.
    directory: TempDir,
}

impl Session {
    /// `ssh` may ask for a password or about a host key, so open one session at a time.
    pub async fn open(host: SshHost) -> Result<Self> {
        // Not in TMPDIR, whose path may be too long for a socket's.
        let directory = tempfile::tempdir_in("/tmp").context("cannot write to /tmp")?;
        let mut session = Self { host, ssh_address: None, is_root: true, directory };
        let mut ssh = session.ssh(r#"sh -c 'echo; echo "$(id -u) $SSH_CONNECTION"'"#);
        let child = ssh.stdin(Stdio::null()).stdout(Stdio::piped()).spawn();
        let output = child.context("cannot run ssh")?.wait_with_output().await?;
        ensure!(output.status.success(), "cannot log in; check that `ssh` reaches it");

        let printed = String::from_utf8_lossy(&output.stdout);
        let mut words = printed.lines().last().unwrap_or_default().split(' ');
        session.is_root = words.next() == Some("0");
        session.ssh_address = words.nth(2).and_then(|it| it.parse().ok());
        session.run("true", &[]).await.context(
            "the user cannot use sudo without a password; allow that, or log in as root",
        )?;
        Ok(session)
    }

    fn ssh(&self, command: &str) -> Command {
        let socket = format!("ControlPath={}/socket", self.directory.path().display());
        let options = [
            "ControlMaster=auto",
            "ControlPersist=15m",
            "Compression=yes",
            "RequestTTY=no",
            &socket,
        ];
        let mut ssh = self.host.command(&options.map(|it| format!("-o{it}")));
        ssh.arg(command).kill_on_drop(true);
        ssh
    }

    fn as_root(&self, command: &str) -> Command {
        let mut ssh = self.ssh(&format!("{}{command}", if self.is_root { "" } else { "sudo -n " }));
        ssh.stdout(Stdio::piped()).stderr(Stdio::piped());
        ssh
    }

    /// Returns what `script` prints. It and its `variables` travel on standard input, and so are on
    /// no command line.
    pub async fn run(&self, script: &str, variables: &[(&str, &str)]) -> Result<String> {
        let assign =
            |(name, value): &(&str, &str)| format!("{name}='{}'\n", value.replace('\'', r"'\''"));
        let variables = String::from_iter(variables.iter().map(assign));
        // The braces make the shell read it all before anything runs.
        let input = format!("{{ {PRELUDE}\n{variables}{script}\n}} </dev/null\n");
        let mut child =
            self.as_root("sh").stdin(Stdio::piped()).spawn().context("cannot run ssh")?;
        if let Some(mut pipe) = child.stdin.take() {
            // If it has ended already, its status says why.
            let _ = pipe.write_all(input.as_bytes()).await;
        }
        printed(child.wait_with_output().await?)
    }

    /// `to` must need no quoting.
    pub async fn upload(&self, file: &Path, to: &str) -> Result<()> {
        let mut ssh = self.as_root(&format!("dd of={to} bs=64k status=none"));
        printed(ssh.stdin(File::open(file)?).spawn()?.wait_with_output().await?).map(drop)
    }
}

fn printed(output: std::process::Output) -> Result<String> {
    let said = String::from_utf8_lossy(&output.stderr);
    let said = said.trim();
    let end = &said[said.floor_char_boundary(said.len().saturating_sub(1000))..];
    ensure!(
        output.status.success(),
        "{}",
        if end.is_empty() { output.status.to_string() } else { text::printable(end) }
    );
    Ok(String::from_utf8_lossy(&output.stdout).into())
}

impl Drop for Session {
    fn drop(&mut self) {
        let socket = format!("-oControlPath={}/socket", self.directory.path().display());
        let _ = self.host.command(&[socket, "-Oexit".into()]).into_std().output();
    }
}
