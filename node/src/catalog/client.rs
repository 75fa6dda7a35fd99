//! Writing to the catalog and reading it fresh, from any node.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, Proposal, Receipt, Rejection, check::check_change_size},
    codec::{self, Feature, Since},
    ids::{Index, NodeId, RequestId},
    text,
};
use mesh_os::clock;
use mesh_wire::peer::{self, Call, Declined};
use rand::seq::IndexedRandom;
use tokio::time::{Instant, timeout_at};

use super::Replica;
use crate::net::Unsent;

/// Leaves a command time to print its answer within 5 s.
const WRITE_TIMEOUT: Duration = Duration::from_millis(4600);
const RETRY_PAUSE: Duration = Duration::from_millis(25);

#[derive(Debug, thiserror::Error)]
pub enum WriteError {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(
        "refused: the mesh has no quorum{}. Nothing was changed. If those nodes are permanently \
         lost, see `meshnode recover`",
        missing(.0)
    )]
    NoQuorum(Vec<String>),
    #[error(
        "outcome unknown: no quorum confirmed the change{}. It may still take effect; the command \
         is safe to repeat",
        missing(.0)
    )]
    Unknown(Vec<String>),
}

impl From<WriteError> for Failure {
    fn from(error: WriteError) -> Self {
        match error {
            WriteError::Rejected(rejection) => rejection.into(),
            WriteError::NoQuorum(_) => FailureKind::NoQuorum.because(error.to_string()),
            WriteError::Unknown(_) => FailureKind::OutcomeUnknown.because(error.to_string()),
        }
    }
}

fn missing(nodes: &[String]) -> String {
    if nodes.is_empty() { String::new() } else { format!(" (missing: {})", text::list(nodes)) }
}

pub fn write_deadline() -> Instant {
    Instant::now() + WRITE_TIMEOUT
}

pub fn proposal(command: Command) -> Proposal {
    Proposal::new(RequestId(rand::random()), clock::wall(), command)
}

/// No leader answered in time.
pub struct NoLeader {
    /// Whether a leader may have received the call, and acted on it.
    reached: bool,
}

impl Replica {
    pub async fn write(&self, command: Command) -> Result<Receipt, WriteError> {
        self.submit(&proposal(command), write_deadline()).await
    }

    /// As [`Self::write`], but also waits for this node's copy to have the change.
    pub async fn write_and_reach(&self, command: Command) -> Result<Index, WriteError> {
        let index = self.write(command).await?.index;
        self.reach(index).await;
        Ok(index)
    }

    /// Returns once a majority of the voters has the change on disk. The leader checks it.
    pub async fn submit(
        &self,
        proposal: &Proposal,
        deadline: Instant,
    ) -> Result<Receipt, WriteError> {
        self.submit_checked(proposal, None, deadline).await
    }

    /// As [`Self::submit`], but the leader skips its check if its catalog is still at `checked_at`.
    pub async fn submit_checked(
        &self,
        proposal: &Proposal,
        checked_at: Option<Index>,
        deadline: Instant,
    ) -> Result<Receipt, WriteError> {
        let bytes = codec::encode(proposal);
        check_change_size(bytes.len())?;
        // A check against a copy that differs from the leader's proves nothing.
        let is_valid = !self.has_diverged.load(Ordering::Relaxed);
        let checked_at =
            checked_at.filter(|_| is_valid && self.catalog().has(Feature::CheckedOnce));
        let call =
            || peer::Propose { proposal: bytes.clone().into(), checked_at: Since(checked_at) };
        match self.ask_leader(call, deadline).await {
            Ok(verdict) => Ok(verdict?),
            Err(NoLeader { reached: true }) => Err(WriteError::Unknown(self.missing_voters())),
            Err(NoLeader { reached: false }) => Err(WriteError::NoQuorum(self.missing_voters())),
        }
    }

    /// The catalog with every change that was confirmed before this call.
    pub async fn fresh(&self, deadline: Instant) -> Result<Arc<Catalog>, WriteError> {
        self.leader().into_iter().for_each(|leader| self.net.prepare::<peer::Propose>(leader));
        let own = self.catalog().index;
        let index = self.ask_leader(|| peer::Barrier {}, deadline).await;
        let catalog = match index {
            // The mesh has lost changes that this copy has, so the two have different histories.
            Ok(index) if index < own => {
                self.doubt.notify_one();
                None
            }
            Ok(index) => timeout_at(deadline, self.reach(index)).await.ok(),
            Err(_) => None,
        };
        catalog.ok_or_else(|| WriteError::NoQuorum(self.missing_voters()))
    }

    /// Waits for this node's copy to reach `index`.
    pub async fn reach(&self, index: Index) -> Arc<Catalog> {
        let _ = self.subscribe().wait_for(|applied| applied.catalog.index >= index).await;
        self.catalog()
    }

    pub async fn ask_leader<T, C>(
        &self,
        call: impl Fn() -> C,
        deadline: Instant,
    ) -> Result<T, NoLeader>
    where
        C: Call<Reply = Result<T, Declined>>,
    {
        let (mut reached, mut lead) = (false, None);
        let mut metrics = self.metrics.clone();
        while Instant::now() < deadline {
            let believed = self.leader();
            let anyone = || self.net.peers().choose(&mut rand::rng()).copied();
            let target = lead.take().or(believed).or_else(anyone).unwrap_or(self.net.me);
            let is_new = |leader| Some(leader) != believed && leader != target;
            let elected = metrics.wait_for(|it| it.current_leader.is_some_and(is_new));
            let reply = tokio::select! {
                reply = self.net.call(target, call(), deadline - Instant::now()) => Some(reply),
                () = tokio::time::sleep_until(deadline) => None,
                // A call to a partitioned leader hangs long after another has been elected.
                Ok(_) = elected => None,
            };
            match reply {
                Some(Ok(Ok(answer))) => return Ok(answer),
                Some(Ok(Err(Declined::NotLeader(hint)))) => lead = hint,
                Some(Err(error)) if error.is::<Unsent>() || error.is::<peer::Refusal>() => {}
                _ => reached = true,
            }
            tokio::time::sleep_until(deadline.min(Instant::now() + RETRY_PAUSE)).await;
        }
        Err(NoLeader { reached })
    }

    /// The voters that seem to be down, or else all the others.
    pub fn missing_voters(&self) -> Vec<String> {
        let (catalog, alive) = (self.catalog(), self.vouched_for.borrow());
        let others: Vec<NodeId> =
            self.voters().into_iter().filter(|id| *id != self.net.me).collect();
        let any_down = others.iter().any(|id| !alive.contains(id));
        let missing = others.into_iter().filter(|id| !any_down || !alive.contains(id));
        let mut names: Vec<_> = missing.map(|id| catalog.node_name(id)).collect();
        names.sort();
        names
    }
}
