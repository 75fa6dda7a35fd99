//! The caller's end of a transfer or a backup job that runs on some node.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, bail};
use mesh_core::{ids::NodeId, model::Exit};
use mesh_wire::{
    peer::{Call, CloseSession, Echo, KeepSession, ReadSession, WriteSession},
    session::{Input, Output},
};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use crate::net::Net;

const CALL_TIMEOUT: Duration = Duration::from_secs(60);
const KEEP_INTERVAL: Duration = Duration::from_secs(3);
const PING_INTERVAL: Duration = Duration::from_millis(250);
const PING_TIMEOUT: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(4);

/// The transfer stays open as long as this value lives, however slowly it is read.
pub struct RemoteSession {
    net: Arc<Net>,
    node: NodeId,
    session: u64,
    _in_use: oneshot::Sender<()>,
}

async fn call<T>(
    net: &Arc<Net>,
    node: NodeId,
    call: impl Call<Reply = Result<T, String>>,
) -> Result<T> {
    let reply = net.call(node, call, CALL_TIMEOUT).await;
    reply.context("the other node cannot be reached")?.map_err(anyhow::Error::msg)
}

/// Gives `work` up once `node` has been silent for a few seconds. A call's own timeout is far
/// longer, because its reply may be large and the link slow.
pub async fn unless_silent<T>(
    net: &Arc<Net>,
    node: NodeId,
    work: impl Future<Output = Result<T>>,
) -> Result<T> {
    let silence = async {
        let mut heard_at = Instant::now();
        while heard_at.elapsed() < net.allowing_for_distance(LONGEST_SILENCE) {
            sleep(PING_INTERVAL).await;
            if net.call(node, Echo { padding: Default::default() }, PING_TIMEOUT).await.is_ok() {
                heard_at = Instant::now();
            }
        }
    };
    tokio::select! {
        result = work => result,
        () = silence => bail!("the other node cannot be reached"),
    }
}

impl RemoteSession {
    pub async fn open(
        net: &Arc<Net>,
        node: NodeId,
        request: impl Call<Reply = Result<u64, String>>,
    ) -> Result<Self> {
        let (session, caller) = (call(net, node, request).await?, net.clone());
        let (_in_use, mut dropped) = oneshot::channel();
        tokio::spawn(async move {
            while timeout(KEEP_INTERVAL, &mut dropped).await.is_err() {
                let _ = caller.call(node, KeepSession { session }, KEEP_INTERVAL).await;
            }
            let _ = caller.call(node, CloseSession { session }, KEEP_INTERVAL).await;
        });
        Ok(Self { net: net.clone(), node, session, _in_use })
    }

    /// An empty write ends the input.
    pub async fn write(&self, bytes: &[u8]) -> Result<()> {
        let input =
            || if bytes.is_empty() { Input::End } else { Input::Bytes(bytes.to_vec().into()) };
        while !call(&self.net, self.node, WriteSession { session: self.session, input: input() })
            .await?
        {}
        Ok(())
    }

    /// Returns `None` once the transfer has succeeded.
    pub async fn read(&self) -> Result<Option<Vec<u8>>> {
        loop {
            match call(&self.net, self.node, ReadSession { session: self.session }).await? {
                None => {}
                Some(Output::Stdout(bytes)) => return Ok(Some(bytes.into_vec())),
                Some(Output::Stderr(why)) => {
                    bail!(TransferError(String::from_utf8_lossy(&why).into()))
                }
                Some(Output::Exit(Exit::Code(0))) => return Ok(None),
                Some(Output::Exit(exit)) => bail!("the transfer {exit}"),
            }
        }
    }
}

/// The error that the volume's node reported.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct TransferError(String);
