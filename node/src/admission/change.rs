//! A command that has passed its check.

use std::sync::Arc;

use mesh_api::Failure;
use mesh_core::{
    catalog::{
        Catalog, Proposal,
        check::{self, Checked},
        view,
    },
    codec::Since,
    ids::Index,
};
use tokio::{task::spawn_blocking, time::Instant};

use super::caller::Caller;

pub struct Change {
    /// The catalog that it was checked against.
    pub before: Arc<Catalog>,
    pub proposal: Proposal,
    pub checked: Checked,
    /// When the check began.
    pub began: Instant,
    /// The index of the catalog to which the leader may apply the command without another check.
    pub checked_at: Option<Index>,
}

impl Change {
    /// Runs on a blocking thread, as checking a large deploy would hold up other requests.
    pub async fn check(
        before: Arc<Catalog>,
        proposal: Proposal,
        caller: Caller,
    ) -> Result<Self, Failure> {
        let began = Instant::now();
        let checking = spawn_blocking(move || {
            let proposal = Proposal { credential: Since(caller.key()), ..proposal };
            let proposal = check::attributed(&before, proposal, Some(caller.actor));
            let checked = check::check(&before, &proposal)?;
            if proposal.command.stores_data() {
                checked.check_growth(&before)?;
            }
            // The leader's check is what puts a raise of the format into the log.
            let checked_at = checked.raise.is_none().then_some(before.index);
            Ok(Self { before, proposal, checked, began, checked_at })
        });
        checking.await.map_err(anyhow::Error::from)?
    }

    /// For the services that it creates, revises or scales.
    pub fn service_warnings(&self, voters: usize) -> Vec<String> {
        let changed = self.after().services_changed_since(&self.before).filter_map(|(old, new)| {
            new.filter(|new| {
                old.is_none_or(|it| (it.scale, it.target()) != (new.scale, new.target()))
            })
        });
        let warnings = |it| {
            let of_replay = view::rollouts::replay_warning(self.after(), it);
            view::replication::warnings(self.after(), it, voters).into_iter().chain(of_replay)
        };
        changed.flat_map(warnings).collect()
    }

    /// The catalog as the command would leave it.
    pub fn after(&self) -> &Catalog {
        &self.checked.after
    }
}
