//! The destination's steps in the catalog, which a move and a restore have in common.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
use mesh_core::{
    catalog::{Catalog, Command, MoveCommand, MoveState, Rejection, VolumeMove, state},
    ids::Index,
};
use parking_lot::Mutex;
use tokio::time::sleep;

use crate::{
    agent::host::Host,
    catalog::{WriteError, proposal, write_deadline},
};

const RETRY_PAUSE: Duration = Duration::from_secs(1);

/// A move's id, the bytes received so far, and what it is waiting for.
pub type Progress = (Index, u64, Option<String>);

pub struct Steps<'a> {
    pub host: &'a Arc<Host>,
    pub record: &'a VolumeMove,
    pub progress: &'a Mutex<Option<Progress>>,
}

impl Steps<'_> {
    pub fn add_bytes(&self, bytes: u64) {
        self.progress.lock().iter_mut().for_each(|it| it.1 += bytes);
    }

    pub fn set_bytes(&self, bytes: u64) {
        self.progress.lock().iter_mut().for_each(|it| it.1 = bytes);
    }

    pub fn set_reason(&self, why: Option<String>) {
        self.progress.lock().iter_mut().for_each(|it| it.2.clone_from(&why));
    }

    fn state_in(&self, catalog: &Catalog) -> MoveState {
        let now = catalog.moves.iter().find(|it| it.id == self.record.id);
        now.map_or(MoveState::Failed, |it| it.state)
    }

    /// Tries until a quorum has answered: each of these commands is safe to repeat.
    pub async fn write(&self, command: impl Into<Command>) -> Result<(), Rejection> {
        let proposal = proposal(command.into());
        loop {
            match self.host.replica.submit(&proposal, write_deadline()).await {
                Ok(receipt) => {
                    self.host.replica.reach(receipt.index).await;
                    return Ok(());
                }
                Err(WriteError::Rejected(rejection)) => return Err(rejection),
                Err(_) => sleep(RETRY_PAUSE).await,
            }
        }
    }

    pub async fn unless_aborted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let aborted = self.host.until(|it| self.state_in(it) == MoveState::Failed);
        tokio::select! {
            result = work => result,
            _ = aborted => Err(anyhow!("it was aborted")),
        }
    }

    /// Has the tasks stopped. If a job is using the data, it waits for that and returns `false`.
    pub async fn switch(&self) -> Result<bool> {
        let VolumeMove { id, volumes, from, .. } = self.record;
        let why = match self.write(MoveCommand::Switch(*id)).await {
            Err(Rejection::Outdated(why)) => why,
            switched => return Ok(switched.map(|()| true)?),
        };
        self.set_reason(Some(why));
        sleep(RETRY_PAUSE).await;
        self.host
            .until(|catalog| {
                self.state_in(catalog) == MoveState::Failed
                    || state::tasks_using(catalog, volumes, *from).iter().all(|(_, is_job)| !is_job)
            })
            .await;
        self.set_reason(None);
        Ok(false)
    }

    pub async fn until_tasks_have_stopped(&self) -> Result<()> {
        let VolumeMove { volumes, from, .. } = self.record;
        self.host.until(|catalog| state::tasks_using(catalog, volumes, *from).is_empty()).await;
        Ok(())
    }

    /// Aborts after an error. Returns once this node's catalog shows how it has ended.
    pub async fn end(&self, result: &Result<()>) {
        if let Err(error) = result {
            let _ = self.write(MoveCommand::Abort(self.record.id, format!("{error:#}"))).await;
        }
        self.host
            .until(|it| matches!(self.state_in(it), MoveState::Done | MoveState::Failed))
            .await;
    }
}
