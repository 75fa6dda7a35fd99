//! Carrying out a standby's [`Duty`] for one copy, and changing to the next as the catalog does.

use std::{future::pending, time::Duration};

use anyhow::{Context, Result};
use mesh_core::{
    catalog::{
        Catalog, Command, OfferedCopy, Outage, StandbyCommand, StandbySet, state,
        view::{
            images::revisions_to_start,
            standby::{self, Duty},
        },
    },
    ids::NodeId,
    time::{Timestamp, millis},
};
use mesh_os::clock;
use mesh_wire::standby::Request;
use tokio::time::{Instant, sleep};

use super::{
    copy::{Copy, Damaged, HomeWentBack},
    handover,
    source::Sources,
};
use crate::agent::image;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(10);
/// A copy that cannot be opened this many times in a row is filled again. That takes a minute.
const OPEN_ATTEMPTS: u32 = 11;
/// A deploy may change the interval or the images at any time.
const LONGEST_SLEEP: Duration = Duration::from_secs(2);
/// An image may also be deleted by hand.
const IMAGE_CHECK_INTERVAL: Duration = Duration::from_secs(60);

/// The home, and its absence if it is absent.
type Absence = Option<(NodeId, Outage)>;

fn situation(catalog: &Catalog, copy: &Copy) -> (Duty, Absence) {
    let home = catalog.standbys.get(&copy.id).map(|it| it.home);
    let absence = home.and_then(|home| Some((home, Outage::of(catalog, home)?)));
    (Duty::of(catalog, copy.id, copy.host.me), absence)
}

/// Returns once the copy has been deleted, and the catalog wants none here.
pub async fn carry_out(copy: &Copy, sources: &Sources) {
    let (host, mut timed) = (&copy.host, (None, clock::monotonic()));
    loop {
        let now @ (duty, absence) = situation(&host.replica.catalog(), copy);
        if timed.0 != absence {
            timed = (absence, clock::monotonic());
        }
        let worker = Worker { copy, sources, absence, absent_since: timed.1 };
        tokio::select! {
            biased;
            _ = host.until(|it| situation(it, copy) != now) => {}
            () = worker.persist_in(duty) => return,
        }
    }
}

struct Worker<'a> {
    copy: &'a Copy,
    sources: &'a Sources,
    absence: Absence,
    /// When this node first saw that, on its monotonic clock.
    absent_since: Timestamp,
}

impl Worker<'_> {
    /// Returns only after [`Duty::Delete`]. Every other duty ends with a change to the catalog.
    async fn persist_in(&self, duty: Duty) {
        let attempts = async {
            let (mut pause, mut times_damaged) = (FIRST_RETRY, 0);
            while let Err(error) = self.attempt(duty, &mut pause).await {
                let problem = format!("{error:#}");
                if self.copy.set_problem(Some(problem.clone())) {
                    tracing::warn!("cannot keep the standby copy {}: {problem}", self.copy.name());
                }
                times_damaged = if error.is::<Damaged>() { times_damaged + 1 } else { 0 };
                // Any other duty needs these very files, which a person may yet be able to repair.
                if times_damaged >= OPEN_ATTEMPTS
                    && matches!(duty, Duty::Follow { .. } | Duty::Delete)
                {
                    let _ = self.copy.give_up(false).await;
                }
                sleep(pause).await;

                pause = (pause * 2).min(LONGEST_RETRY);
            }
            if duty != Duty::Delete {
                pending().await
            }
        };
        tokio::select! {
            () = attempts => {}
            () = self.keep_images(), if matches!(duty, Duty::Follow { .. }) => {}
        }
    }

    async fn attempt(&self, duty: Duty, pause: &mut Duration) -> Result<()> {
        let (copy, catalog) = (self.copy, self.copy.host.replica.catalog());
        // What a restart has left of a copy that was being put in place, or set aside.
        if !matches!(duty, Duty::Install | Duty::SetAside) && copy.open().await?.is_withdrawn {
            self.set_aside(false).await?;
        }
        let Some(set) = catalog.standbys.get(&copy.id).filter(|_| duty != Duty::Delete) else {
            return self.delete(&catalog).await;
        };
        let node = copy.host.me;
        let command = match duty {
            Duty::Follow { .. } => loop {
                let Err(error) = self.follow(set, pause).await;
                if !error.is::<HomeWentBack>() {
                    return Err(error);
                }
                self.set_aside(false).await?;
            },
            Duty::Wait | Duty::Delete => return Ok(()),
            Duty::SetAside => return self.set_aside(true).await,
            Duty::Offer => self.offer(&catalog, set).await?,
            // The copy may have been deleted since it was offered.
            Duty::FailOver(offer) => match copy.open().await?.record {
                Some(_) => StandbyCommand::FailOver { offer, by_hand: false },
                None => self.offer(&catalog, set).await?,
            },
            Duty::Install => {
                let set_aside = handover::install(&copy.host, &copy.open().await?, set).await?;
                StandbyCommand::Installed { node, set_aside }
            }
        };
        self.write(command).await
    }

    async fn write(&self, command: StandbyCommand) -> Result<()> {
        self.copy.host.replica.write(Command::Standby(self.copy.id, command)).await?;
        Ok(())
    }

    /// Makes rounds until one fails. Each that succeeds resets `pause`.
    async fn follow(
        &self,
        set: &StandbySet,
        pause: &mut Duration,
    ) -> Result<std::convert::Infallible> {
        let (copy, host) = (self.copy, &self.copy.host);
        self.adopt_moved(set).await?;
        loop {
            // Several standbys ask at about the same time, and can share a snapshot.
            let max_age = standby::interval_of(&host.replica.catalog(), set) / 2;
            let rest = copy.renew(set, Request::Round { max_age }, &drop).await?;
            let rested_at = Instant::now() + rest;
            copy.set_problem(None);
            *pause = FIRST_RETRY;
            loop {
                let interval = standby::interval_of(&host.replica.catalog(), set);
                let until_due = interval.saturating_sub(copy.age(set).unwrap_or(interval));
                match until_due.max(rested_at - Instant::now()) {
                    Duration::ZERO => break,
                    left => sleep(left.min(LONGEST_SLEEP)).await,
                }
            }
        }
    }

    async fn adopt_moved(&self, set: &StandbySet) -> Result<()> {
        let (host, mut open) = (&self.copy.host, self.copy.open().await?);
        if set.moved_from == Some(host.me) && open.record.is_none() {
            handover::adopt_moved(host, &mut open, set, self.sources.last_snapshot(set.id)).await?;
        }
        Ok(())
    }

    /// So that a failover pulls nothing. It never returns.
    async fn keep_images(&self) {
        let (host, mut held) = (&self.copy.host, None);
        loop {
            let catalog = host.replica.catalog();
            let set = catalog.standbys.get(&self.copy.id).filter(|it| it.in_engine);
            let plan =
                set.and_then(|it| state::group_of(&catalog, it.volumes.clone(), it.home).ok());
            let wanted = plan.map(|it| revisions_to_start(&catalog, &it)).unwrap_or_default();
            if held.as_ref().is_none_or(|(it, until)| *it != wanted || *until <= Instant::now()) {
                let fetched = image::fetch_ahead(host, &catalog, &wanted).await;
                self.copy.set_image_problem(fetched.err().map(|it| format!("{it:#}")));
                held = Some((wanted, Instant::now() + IMAGE_CHECK_INTERVAL));
            }
            sleep(LONGEST_SLEEP).await;
        }
    }

    async fn offer(&self, catalog: &Catalog, set: &StandbySet) -> Result<StandbyCommand> {
        let (home, outage) = self.absence.context("the home has come back")?;
        // Without that snapshot the volumes stay where `volume use` can find them.
        if self.sources.last_snapshot(set.id).is_some() {
            self.adopt_moved(set).await?;
        }
        self.copy.open().await?;
        let absent_for = clock::monotonic().since(self.absent_since);
        let copy = self.copy.age(set).map(|age| OfferedCopy {
            at: Timestamp(clock::wall().0.saturating_sub(millis(age))),
            loss: standby::loss(catalog, home, age, absent_for),
        });
        Ok(StandbyCommand::Offer { node: self.copy.host.me, term: set.term, home, outage, copy })
    }

    /// With `is_awaited`, the catalog is told even if there was nothing to set aside.
    async fn set_aside(&self, is_awaited: bool) -> Result<()> {
        let Copy { host, id, .. } = self.copy;
        let volumes = host.replica.catalog().standbys.get(id).map(|it| it.volumes.clone());
        let names =
            handover::set_aside(&self.copy.open().await?, volumes.clone().unwrap_or_default())
                .await?;
        let is_news = names.values().any(|it| host.replica.catalog().volume(it).is_err());
        if volumes.is_some() && (is_awaited || is_news) {
            self.write(StandbyCommand::SetAside { node: host.me, names }).await?;
        }
        self.copy.give_up(true).await
    }

    async fn delete(&self, catalog: &Catalog) -> Result<()> {
        let record = self.copy.open().await?.record;
        // A catalog that was restored from a backup cannot know what the copy holds.
        if record.is_some_and(|it| it.mesh != catalog.mesh || it.index > catalog.index) {
            tracing::warn!(
                "volume {} is a standby copy from before the mesh was restored; delete it if you \
                 do not need its files",
                self.copy.name()
            );
            return Ok(());
        }
        self.copy.give_up(true).await
    }
}
