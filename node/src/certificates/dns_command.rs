//! The user's program that sets a DNS challenge's record. It is called as lego's `exec` is.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use mesh_core::text;
use tokio::{
    io::AsyncReadExt,
    process::Command,
    time::{sleep, timeout},
};

use super::dns::Resolver;

const COMMAND_TIMEOUT: Duration = Duration::from_secs(60);
const PROPAGATION_TIMEOUT: Duration = Duration::from_secs(120);
/// The longest that [`Record::publish`] takes.
pub const TIMEOUT: Duration = COMMAND_TIMEOUT.saturating_add(PROPAGATION_TIMEOUT);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const MAX_ERROR_BYTES: u64 = 500;

#[derive(Clone)]
pub struct Record {
    pub program: String,
    pub name: String,
    pub text: String,
}

impl Record {
    /// Succeeds even if the record never shows, as an internal DNS server may hide the public zone.
    pub async fn publish(&self, resolver: &Resolver) -> Result<()> {
        self.run("present").await?;
        let visible = async {
            while !resolver.has_text(&self.name, &self.text).await {
                sleep(POLL_INTERVAL).await;
            }
        };
        let _ = timeout(PROPAGATION_TIMEOUT, visible).await;
        Ok(())
    }

    pub async fn remove(self) {
        if let Err(error) = self.run("cleanup").await {
            tracing::warn!("the DNS record {} may be left over: {error:#}", self.name);
        }
    }

    async fn run(&self, action: &str) -> Result<()> {
        let Self { program, name, text } = self;
        let mut command = Command::new(program);
        command.args([action, &format!("{name}."), text]).kill_on_drop(true);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
        let running = async {
            let mut child = command.spawn().context("cannot start it on the leader")?;
            let (mut errors, mut said) =
                (child.stderr.take().context("it has no stderr")?, Vec::new());
            (&mut errors).take(MAX_ERROR_BYTES).read_to_end(&mut said).await?;
            tokio::io::copy(&mut errors, &mut tokio::io::sink()).await?;
            let (status, said) = (child.wait().await?, String::from_utf8_lossy(&said));
            ensure!(status.success(), "{status}: {}", text::one_line(said.trim()));
            Ok(())
        };
        let finished = timeout(COMMAND_TIMEOUT, running).await.context("it timed out").flatten();
        finished.with_context(|| format!("`{program} {action}` failed"))
    }
}
