//! This node's part in standby copies: as the home of some volumes, and as the standby of others.

mod copy;
mod duties;
mod handover;
mod home;
mod source;
mod statuses;

use std::{collections::BTreeMap, sync::Arc};

use actix::Addr;
use anyhow::{Context, Result};
use copy::Copy;

use mesh_core::{
    catalog::{Catalog, Command, StandbyCommand, StandbySet, view::standby::Duty},
    ids::StandbyId,
};
use mesh_keeper::session::Session;
use mesh_wire::{
    peer::OpenStandby,
    standby::{CopyStatus, Request},
};
use parking_lot::Mutex;
use source::Sources;
pub use statuses::{Statuses, read_statuses};

use super::{
    actor::AgentActor,
    host::Host,
    volumes::{Sizes, Steps, incoming_move},
};

pub struct Standbys {
    host: Arc<Host>,
    sizes: Arc<Sizes>,
    sources: Arc<Sources>,
    copies: Mutex<BTreeMap<StandbyId, Arc<Copy>>>,
}

impl Standbys {
    pub fn new(host: Arc<Host>, agent: Addr<AgentActor>, sizes: Arc<Sizes>) -> Self {
        let sources = Arc::new(Sources::new(host.clone(), agent));
        Self { host, sizes, sources, copies: Mutex::default() }
    }

    pub async fn run(self: &Arc<Self>) {
        let host = &self.host;
        host.until_registered().await;
        let leftovers = async {
            for in_engine in [false, true] {
                for id in copy::on_disk(host, in_engine).await.unwrap_or_default() {
                    self.keep(id, in_engine);
                }
            }
        };
        let mut earlier = Arc::<Catalog>::default();
        let follow = host.replica.follow(async |catalog| {
            if !catalog.standbys.ptr_eq(&earlier.standbys) {
                let is_own =
                    |it: &&Arc<StandbySet>| Duty::of(&catalog, it.id, host.me) != Duty::Delete;
                catalog
                    .standbys
                    .0
                    .values()
                    .filter(is_own)
                    .for_each(|it| _ = self.keep(it.id, it.in_engine));
                self.sources.follow(&catalog);
            }
            earlier = catalog;
        });

        tokio::join!(leftovers, follow, home::run(host, &self.sizes, &self.sources));
    }

    /// Has the duties for this node's copy of a set carried out, until that is deleted.
    fn keep(self: &Arc<Self>, id: StandbyId, in_engine: bool) -> Arc<Copy> {
        let start = || {
            let (this, copy) =
                (self.clone(), Arc::new(Copy::new(self.host.clone(), id, in_engine)));
            let kept = copy.clone();
            actix::spawn(async move {
                duties::carry_out(&kept, &this.sources).await;
                this.copies.lock().remove(&id);
            });
            copy
        };
        self.copies.lock().entry(id).or_insert_with(start).clone()
    }

    pub fn open(&self, call: OpenStandby) -> Result<Session> {
        self.sources.open(call)
    }

    pub fn statuses(&self) -> Vec<CopyStatus> {
        let catalog = self.host.replica.catalog();
        let status = |copy: &Arc<Copy>| Some(copy.status(catalog.standbys.get(&copy.id)?));
        self.copies.lock().values().filter_map(status).collect()
    }

    /// A move to a standby is a few more rounds of its copy, which stays whole throughout.
    pub async fn receive_move(self: &Arc<Self>, steps: &Steps<'_>, set: &StandbySet) -> Result<()> {
        let copy = self.keep(set.id, set.in_engine);
        let copying = async {
            incoming_move::pull_images(steps).await?;
            let count = |bytes| steps.add_bytes(bytes);
            let round = async |_| copy.renew(set, Request::UrgentRound, &count).await.map(drop);
            incoming_move::in_rounds(steps, round).await
        };
        steps.unless_aborted(copying).await?;
        let finish = StandbyCommand::FinishMove { id: steps.record.id, term: set.term };
        steps.write(Command::Standby(set.id, finish)).await.context("the move cannot finish")
    }
}
