//! Choosing and watching the standbys of this node's volumes, as [`WantedSet::review`] decides.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use mesh_core::{
    catalog::{
        Catalog, Command, Location, Outage, StandbyCommand, StandbySet, StandbyStage, state,
        view::standby::{Standing, WantedSet, volumes_wanting_standby},
    },
    ids::{NodeId, StandbyId},
    model::MountSource,
    text,
    time::Timestamp,
};
use mesh_os::clock;
use mesh_wire::peer::{IdentifyEngine, MeasureVolumes, TakeInventory};
use tokio::time::{sleep, timeout};

use super::{
    source::Sources,
    statuses::{Statuses, read_statuses},
};
use crate::agent::{
    host::Host,
    volumes::{Sizes, Store},
};

/// Merges a burst of changes.
const PAUSE: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_secs(2);
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);
const REFUSED_FOR: Duration = Duration::from_secs(15);
/// A reason may have figures that keep changing, and each report is a write to the catalog.
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

pub async fn run(host: &Arc<Host>, sizes: &Arc<Sizes>, sources: &Sources) {
    let mut home = Home { host, sizes, sources, watches: BTreeMap::new() };
    loop {
        let catalog = host.replica.catalog();
        let changed = host.until(|it| it.index != catalog.index);
        match home.review_all(&catalog).await {
            true => drop(timeout(POLL_INTERVAL, changed).await),
            false => drop(changed.await),
        }
        sleep(PAUSE).await;
    }
}

struct Home<'a> {
    host: &'a Arc<Host>,
    sizes: &'a Arc<Sizes>,
    sources: &'a Sources,
    /// By each set's first volume, since a set that is wanted may not exist yet.
    watches: BTreeMap<String, Watch>,
}

/// All times are on the monotonic clock.
#[derive(Default)]
struct Watch {
    standbys: BTreeMap<NodeId, Seen>,
    refused: BTreeMap<NodeId, (Timestamp, String)>,
    reported_at: Option<Timestamp>,
}

struct Seen {
    /// When it last answered, and the age of its copy then.
    copy: Option<(Timestamp, Duration)>,
    progress_at: Timestamp,
    problem: Option<String>,
}

impl Watch {
    fn observe(&mut self, set: Option<&StandbySet>, statuses: &Statuses, now: Timestamp) {
        self.refused.retain(|_, (at, _)| now.since(*at) < REFUSED_FOR);
        self.standbys.retain(|node, _| set.is_some_and(|it| it.nodes.contains(node)));
        for (id, node) in set.iter().flat_map(|set| set.nodes.iter().map(|it| (set.id, *it))) {
            let new = Seen { copy: None, progress_at: now, problem: None };
            let seen = self.standbys.entry(node).or_insert(new);
            let Some(status) = statuses.get(&(id, node)) else { continue };
            (seen.copy, seen.problem) = (status.age.map(|it| (now, it)), status.problem.clone());
            let idle_for = if status.is_filling { Some(Duration::ZERO) } else { status.age };
            if let Some(idle_for) = idle_for.filter(|it| *it < now.since(seen.progress_at)) {
                seen.progress_at = seen.progress_at + (now.since(seen.progress_at) - idle_for);
            }
        }
    }

    fn standings(&self, now: Timestamp) -> BTreeMap<NodeId, Standing> {
        let refused =
            self.refused.iter().map(|(node, (_, why))| (*node, Standing::Refused(why.clone())));
        let chosen = self.standbys.iter().map(|(node, seen)| {
            let age = seen.copy.map(|(at, age)| age + now.since(at));
            let (idle_for, problem) = (now.since(seen.progress_at), seen.problem.clone());
            (*node, Standing::Chosen { age, idle_for, problem })
        });
        refused.chain(chosen).collect()
    }
}

impl Home<'_> {
    /// Returns whether this node has any set to watch.
    async fn review_all(&mut self, catalog: &Catalog) -> bool {
        let me = self.host.me;
        let mut sets = Vec::from_iter(catalog.standbys.in_use().filter(|it| it.home == me));
        let names = volumes_wanting_standby(catalog, me);
        let mut watches = std::mem::take(&mut self.watches);
        if sets.is_empty() && names.is_empty() || Outage::of(catalog, me).is_some() {
            return false;
        }
        let (statuses, mut done) =
            (read_statuses(&self.host.net, catalog, Some(me)).await, BTreeSet::new());
        for name in names {
            if done.contains(name) {
                continue;
            }
            let Some(wanted) = WantedSet::of(catalog, name).transpose() else { continue };
            let volumes = wanted.as_ref().map_or([name.clone()].into(), |it| it.volumes.clone());
            let set = sets.extract_if(.., |it| !it.volumes.is_disjoint(&volumes)).next();
            let mut watch = watches.remove(name).unwrap_or_default();
            watch.observe(set.map(|it| &**it), &statuses, clock::monotonic());
            let is_moving = volumes.iter().any(|it| state::refuse_if_moving(catalog, it).is_err());
            let reviewed = match (wanted, set) {
                _ if is_moving => Ok(()),
                (Ok(wanted), _) => {
                    self.review(catalog, &wanted, set.map(|it| &**it), &mut watch).await
                }
                (Err(why), Some(set)) => self.report(set, Some(why.to_string()), &mut watch).await,
                // A set with no standbys, so that the reason can be reported.
                (Err(_), None) => {
                    let (volumes, nodes) = (volumes.clone(), BTreeSet::new());
                    let assign = StandbyCommand::Assign { home: me, volumes, nodes };
                    self.write(rand::random::<u64>().into(), assign).await
                }
            };
            if let Err(error) = reviewed {
                tracing::debug!("cannot review the standbys of volume {name}: {error:#}");
            }
            self.watches.insert(name.clone(), watch);
            done.extend(volumes);
        }
        for set in sets.into_iter().filter(|it| it.stage == StandbyStage::Active) {
            let _ = self.end(set).await;
        }
        true
    }

    async fn review(
        &self,
        catalog: &Catalog,
        wanted: &WantedSet<'_>,
        set: Option<&StandbySet>,
        watch: &mut Watch,
    ) -> Result<()> {
        let is_failing = set.is_some_and(|it| self.sources.is_failing(it.id));
        let review = wanted.review(&watch.standings(clock::monotonic()), is_failing, clock::wall());
        let (home, volumes) = (self.host.me, wanted.volumes.clone());
        let id = set.map_or_else(|| rand::random::<u64>().into(), |it| it.id);
        let mut nodes = review.nodes;
        for node in nodes.clone().into_iter().filter(|it| !watch.standbys.contains_key(it)) {
            if let Err(why) = self.probe(catalog, wanted, node, self.size_of(wanted).await).await {
                watch.refused.insert(node, (clock::monotonic(), why));
                nodes.remove(&node);
            }
        }
        match set.filter(|it| (&it.volumes, &it.nodes) == (&volumes, &nodes)) {
            Some(set) => self.report(set, review.behind, watch).await,
            None => self.write(id, StandbyCommand::Assign { home, volumes, nodes }).await,
        }
    }

    async fn size_of(&self, wanted: &WantedSet<'_>) -> u64 {
        let location =
            |it: &String| Location::Volume { name: it.clone(), in_engine: wanted.in_engine };
        let sizes = self.sizes.read(self.host, wanted.volumes.iter().map(location).collect()).await;
        // An unknown size only makes the choice worse: a standby that fills up is replaced.
        sizes.into_iter().flatten().sum()
    }

    /// What only `node` itself knows of its fitness. The error completes "the node …".
    async fn probe(
        &self,
        catalog: &Catalog,
        wanted: &WantedSet<'_>,
        node: NodeId,
        bytes: u64,
    ) -> Result<(), String> {
        let (net, in_engine) = (&self.host.net, wanted.in_engine);
        let mounts = wanted.plan.slots.keys().flat_map(|id| &catalog.services[id].target().mounts);
        let paths = mounts.filter_map(|it| match &it.source {
            MountSource::Bind { path, .. } => Some(path.clone()),
            _ => None,
        });
        let (images, volumes, directories, ports) = Default::default();
        let inventory =
            TakeInventory { images, volumes, directories, paths: paths.collect(), ports };
        let engine_of = async |node| match in_engine {
            true => net.ask(node, IdentifyEngine {}, PROBE_TIMEOUT).await,
            false => Ok(NodeId::to_string(&node)),
        };
        let (measures, inventory, theirs, own) = tokio::try_join!(
            net.ask(node, MeasureVolumes { names: BTreeSet::new(), in_engine }, PROBE_TIMEOUT),
            net.ask(node, inventory, PROBE_TIMEOUT),
            engine_of(node),
            engine_of(self.host.me),
        )
        .map_err(|error| format!("cannot keep a copy: {error:#}"))?;
        if theirs == own {
            return Err("shares its container engine with the volume's node".into());
        }
        if let Some(path) = inventory.missing_paths.first() {
            return Err(format!("does not have {path}"));
        }
        if measures.free.bytes < bytes + bytes / 10 {
            return Err(format!("has no room for {}", text::bytes(bytes)));
        }
        Ok(())
    }

    async fn report(
        &self,
        set: &StandbySet,
        behind: Option<String>,
        watch: &mut Watch,
    ) -> Result<()> {
        let now = clock::monotonic();
        let is_due = watch.reported_at.is_none_or(|it| now.since(it) >= REPORT_INTERVAL);
        if behind.is_some() != set.behind.is_some() || behind != set.behind && is_due {
            watch.reported_at = Some(now);
            self.write(set.id, StandbyCommand::Report { home: self.host.me, behind }).await?;
        }
        Ok(())
    }

    /// The standbys then delete their copies, which they may only if this node has the data.
    async fn end(&self, set: &StandbySet) -> Result<()> {
        let store = Store::open(self.host, set.in_engine).await?;
        for name in &set.volumes {
            ensure!(!store.has_vanished(name).await?, "volume {name} has been deleted");
        }
        self.write(set.id, StandbyCommand::End { home: self.host.me }).await
    }

    async fn write(&self, id: StandbyId, command: StandbyCommand) -> Result<()> {
        self.host.replica.write_and_reach(Command::Standby(id, command)).await?;
        Ok(())
    }
}
