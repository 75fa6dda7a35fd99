//! A round's changes on their way through a session, for a move or a standby copy.
//!
//! Disk work blocks, so it runs on another thread. Waiting for the other node takes no thread.

use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use mesh_core::{codec, model::Exit};
use mesh_keeper::session::{Ends, Session};
use mesh_volume::{Findings, Sender};
use mesh_wire::{
    session::{Input, Output},
    volume::Change,
};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

use crate::agent::remote_session::RemoteSession;

/// The size of one output message. Each takes a round trip, and a few are buffered at each end.
pub const CHUNK_BYTES: usize = 1 << 20;
pub const CALLER_GONE: &str = "the caller has disconnected";

/// Runs `transfer` as a session, whose last output tells how it ended.
pub fn serve<F>(transfer: impl FnOnce(Ends) -> F) -> Session
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let (session, ends) = Session::new();
    let (output, transfer) = (ends.output.clone(), transfer(ends));
    tokio::spawn(async move {
        let last = match transfer.await {
            Ok(()) => Output::Exit(Exit::Code(0)),
            Err(error) => Output::Stderr(format!("{error:#}").into_bytes().into()),
        };
        let _ = output.send(last).await;
    });
    session
}

/// `None` once the caller has no more.
pub async fn next_request<T: DeserializeOwned>(ends: &mut Ends) -> Result<Option<T>> {
    match ends.input.recv().await.context(CALLER_GONE)? {
        Input::Bytes(bytes) => Ok(Some(codec::decode(&bytes)?)),
        Input::Resize(_) | Input::End => Ok(None),
    }
}

/// Sends one round, and gives `sender` back for the next. The round has no end if this is
/// cancelled, or if anything in the tree is newer than `unchanged_since`.
pub async fn send(
    mut sender: Sender,
    is_last: bool,
    unchanged_since: Option<SystemTime>,
    ends: &Ends,
) -> Result<Sender> {
    let cancelled = CancellationToken::new();
    let _cancel_on_drop = cancelled.clone().drop_guard();
    let check = move |findings: &Findings| {
        ensure!(!cancelled.is_cancelled(), "the round was interrupted");
        match findings.latest_change.as_ref().zip(unchanged_since) {
            Some(((at, path), since)) if *at > since => {
                bail!("another program has changed {path} in the snapshot")
            }
            _ => Ok(()),
        }
    };

    let (output, mut batch, mut bytes) = (ends.output.clone(), Vec::new(), 0);
    let mut sink = move |change: Change| {
        let is_end = matches!(change, Change::End);
        bytes += codec::size_of(&change);
        batch.push(change);
        if is_end || bytes >= CHUNK_BYTES {
            let chunk = Output::Stdout(codec::encode(&std::mem::take(&mut batch)).into());
            output.blocking_send(chunk).ok().context(CALLER_GONE)?;
            bytes = 0;
        }
        Ok(())
    };
    spawn_blocking(move || sender.checked_round(is_last, &mut sink, check).map(|_| sender)).await?
}

/// Reads one round. Each batch goes to `write`, with its size, while the next is being fetched.
pub async fn receive(
    source: &RemoteSession,
    mut write: impl AsyncFnMut(Vec<Change>, u64) -> Result<()>,
) -> Result<()> {
    let fetch = async || {
        let bytes = source.read().await?.context("the transfer ended early")?;
        anyhow::Ok((codec::decode::<Vec<Change>>(&bytes)?, bytes.len() as u64))
    };
    let (mut changes, mut bytes) = fetch().await?;
    while !matches!(changes.last(), Some(Change::End)) {
        ((), (changes, bytes)) = tokio::try_join!(write(changes, bytes), fetch())?;
    }
    write(changes, bytes).await
}
