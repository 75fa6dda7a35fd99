//! Choosing between the copies of a volume. Only a person does that.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::future::join_all;
use mesh_api::{Changed, Failure, FailureKind, UseVolume};
use mesh_core::{
    catalog::{Catalog, Command, DataCommand, VolumeCopy},
    ids::NodeId,
    model::{Scale, ServiceSpec, check_volume_name},
    text,
};
use mesh_os::clock;
use mesh_wire::{
    peer::{AcceptVolume, Call, DescribeVolume, FindData},
    volume::Contents,
};

use super::{Admission, inquiry::INVENTORY_TIMEOUT};
use crate::catalog::{proposal, write_deadline};

/// It walks the whole tree. A copy that takes longer is described without its age.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(20);
const ACCEPT_TIMEOUT: Duration = Duration::from_secs(10);

/// One node's copy, with its contents if the node could tell.
pub(super) struct Described {
    pub copy: VolumeCopy,
    node_name: String,
    contents: Option<Contents>,
}

impl Described {
    fn is_empty(&self) -> bool {
        self.contents.is_some_and(|it| it.space.files == 0)
    }
}

impl std::fmt::Display for Described {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "the copy on {} ", self.node_name)?;
        match self.contents {
            None => f.write_str("(age unknown)"),
            Some(_) if self.is_empty() => f.write_str("(empty)"),
            Some(Contents { space, written_at }) => {
                let age = Duration::from_secs(clock::wall().since(written_at).as_secs());
                write!(
                    f,
                    "({}, last written {} ago, at {written_at})",
                    text::bytes(space.bytes),
                    text::duration(age)
                )
            }
        }
    }
}

impl Admission {
    pub(super) async fn describe_copy(&self, catalog: &Catalog, copy: VolumeCopy) -> Described {
        let call = DescribeVolume { name: copy.name.clone(), in_engine: copy.in_engine };
        let answer = self.net.call(copy.node, call, DESCRIBE_TIMEOUT).await;
        let contents = answer.ok().and_then(Result::ok).flatten();
        Described { node_name: catalog.node_name(copy.node), copy, contents }
    }

    /// Has its node start tasks on it, whatever that node has noted of it.
    pub(super) async fn accept_copy(
        &self,
        catalog: &Catalog,
        copy: &VolumeCopy,
    ) -> Result<(), Failure> {
        if !self.net.knows_format(copy.node, AcceptVolume::SINCE) {
            return Ok(());
        }
        let call = AcceptVolume { name: copy.name.clone(), in_engine: copy.in_engine };
        let answer = self.net.call(copy.node, call, ACCEPT_TIMEOUT).await;
        answer.unwrap_or_else(|error| Err(format!("{error:#}"))).map_err(|why| {
            let node = catalog.node_name(copy.node);
            FailureKind::Refused
                .because(format!("cannot use volume {} on {node}: {why}", copy.name))
        })
    }

    /// Makes one node's copy the volume. Its services are those that then run on that.
    pub async fn use_volume(&self, name: String, request: UseVolume) -> Result<Changed, Failure> {
        check_volume_name(&name).map_err(|why| FailureKind::Invalid.because(why))?;
        let refuse = |why: String| Err(FailureKind::Refused.because(why));
        let catalog = self.replica.fresh(write_deadline()).await?;
        let (node, known) = (catalog.find_node(&request.node)?, catalog.volumes.0.get(&name));
        catalog.check_copy_choice(&name, node.id)?;
        let kinds = known.map_or(vec![false, true], |it| vec![it.in_engine]);
        let wanted = kinds
            .into_iter()
            .filter(|in_engine| node.has_engine || !in_engine)
            .map(|it| (name.clone(), it));
        let copies = self.find_copies(&wanted.collect()).await;
        if copies.silent.contains(&node.id)
            || known.is_some_and(|it| it.in_engine && !node.has_engine)
        {
            return refuse(format!(
                "node {} did not say whether it has volume {name}; check that it and its container engine run",
                node.name()
            ));
        }
        let found = copies.found.into_iter().rfind(|it| it.node == node.id);
        let (copy, data) = match (found, known) {
            (Some(copy), _) => {
                let found = self.describe_copy(&catalog, copy).await;
                if request.empty && !found.is_empty() {
                    return refuse(format!(
                        "volume {name} would not start empty, but on {found}; leave --empty out, or choose another node"
                    ));
                }
                (found.copy.clone(), found.to_string())
            }
            (None, Some(known)) if request.empty => {
                let copy =
                    VolumeCopy { name: name.clone(), in_engine: known.in_engine, node: node.id };
                (copy, format!("an empty volume on {}", node.name()))
            }
            (None, _) => {
                catalog.volume(&name)?;
                return refuse(format!(
                    "node {} has no copy of volume {name}; choose another, or start without the data by adding --empty",
                    node.name()
                ));
            }
        };
        let replacing = known.and_then(|it| it.home);
        let replaced =
            replacing.filter(|home| *home != node.id).map(|home| catalog.node_name(home));
        if let Some(home) =
            replaced.as_ref().filter(|_| !request.empty && !request.accept_data_loss)
        {
            return refuse(format!(
                "volume {name} would go back to {data}, without what was written on {home} since; to do \
                 that, add --accept-data-loss"
            ));
        }
        let command = (replacing != Some(node.id))
            .then(|| Command::Data(DataCommand::UseCopy { copy: copy.clone(), replacing }));
        command.iter().try_for_each(|it| catalog.preview(&proposal(it.clone())).map(drop))?;
        self.accept_copy(&catalog, &copy).await?;
        let mut changed = match command {
            Some(command) => self.commit(&proposal(command), write_deadline()).await?,
            None => Changed::default(),
        };
        let left = replaced.map(|home| format!("; what was written on {home} is not in it, and that copy is never used again unless you choose it"));
        changed.warnings.push(format!("volume {name} is now {data}{}", left.unwrap_or_default()));
        Ok(changed)
    }

    /// Refuses to choose for a volume that has yet to get a home, and that several nodes have data in.
    /// Empty copies beside one with data are dropped from `found`.
    pub(super) async fn refuse_ambiguous_volumes(
        &self,
        catalog: &Catalog,
        spec: &ServiceSpec,
        found: &mut BTreeSet<(String, NodeId)>,
    ) -> Result<(), Failure> {
        let in_engine = spec.template.container().is_some();
        for (name, (nodes, wanted)) in contested_volumes(catalog, spec, found) {
            let copies =
                nodes.into_iter().map(|node| VolumeCopy { name: name.clone(), in_engine, node });
            let mut copies =
                join_all(Vec::from_iter(copies.map(|it| self.describe_copy(catalog, it)))).await;
            if copies.iter().all(Described::is_empty) {
                continue;
            }
            // The catalog may place a task with any copy that it has on record.
            let is_recorded =
                |node| catalog.volumes.0.get(&name).is_some_and(|it| it.copies.contains(&node));
            for empty in copies.extract_if(.., |it| it.is_empty() && !is_recorded(it.copy.node)) {
                found.remove(&(name.clone(), empty.copy.node));
            }
            if self.count_distinct(catalog, &copies).await > wanted {
                let command = if wanted == 1 {
                    format!("`meshnode volume use {name} NODE`, or with ")
                } else {
                    String::new()
                };
                return Err(FailureKind::Refused.because(format!(
                    "several nodes have a volume {name}, and {} cannot tell which is the right one: {}. \
                     Choose with {command}a placement constraint, and then try again",
                    spec.name,
                    text::list(&copies)
                )));
            }
        }
        Ok(())
    }

    /// Nodes that share an engine, as those of `dev` do, have one copy between them.
    pub(super) async fn count_distinct(&self, catalog: &Catalog, copies: &[Described]) -> usize {
        let mut stores = BTreeSet::new();
        for Described { copy, .. } in copies {
            let engine = match copy.in_engine {
                true => self.identify_engine(catalog, copy.node).await.ok(),
                false => None,
            };
            stores.insert(engine.unwrap_or_else(|| copy.node.to_string()));
        }
        stores.len()
    }

    /// A service that is deployed anew has forgotten its node. Its one task prefers those where the
    /// paths that it writes to are not empty.
    pub(super) async fn prefer_nodes_with_data(
        &self,
        catalog: &Catalog,
        spec: &mut ServiceSpec,
        nodes: &[NodeId],
    ) {
        let paths = BTreeSet::from_iter(spec.template.data_paths().cloned());
        let has_home = catalog.service_named(&spec.name).is_some_and(|it| !it.homes.is_empty());
        if paths.is_empty() || has_home || spec.scale.is_some_and(|it| it != Scale::Replicas(1)) {
            return;
        }
        let is_equipped =
            |node: &&NodeId| spec.found.equipped.is_empty() || spec.found.equipped.contains(node);
        let ask = nodes.iter().filter(is_equipped).map(async |node| {
            let answer =
                self.net.call(*node, FindData { paths: paths.clone() }, INVENTORY_TIMEOUT).await;
            Some((*node, answer.ok()?.len()))
        });
        // A node that did not answer may be the one.
        let Some(counts) = Option::<Vec<_>>::from_iter(join_all(Vec::from_iter(ask)).await) else {
            return;
        };
        let most = counts.iter().map(|(_, count)| *count).max().unwrap_or(0);
        if counts.iter().any(|(_, count)| *count < most) {
            spec.found.equipped = counts
                .into_iter()
                .filter(|(_, count)| *count == most)
                .map(|(node, _)| node)
                .collect();
        }
    }
}

/// The volumes that no task has had, and that more of the possible nodes have than need them. Each
/// comes with those nodes, and with how many copies are needed.
fn contested_volumes(
    catalog: &Catalog,
    spec: &ServiceSpec,
    found: &BTreeSet<(String, NodeId)>,
) -> BTreeMap<String, (BTreeSet<NodeId>, usize)> {
    let (placement, scale) = (&spec.template.placement, spec.scale.unwrap_or(Scale::Replicas(1)));
    let copies_wanted = |name: &str| {
        // A slot's own volume has the slot in its name.
        let volumes = spec.template.local_volumes().filter(|it| it.name == name || !it.is_fixed());
        volumes.map(|it| it.copies_wanted(scale, placement)).max().unwrap_or(1)
    };
    let is_possible = |id: &NodeId| {
        catalog
            .nodes
            .get(id)
            .is_some_and(|node| placement.constraints.iter().all(|it| it.admits(node)))
    };
    let mut contested = BTreeMap::<String, (BTreeSet<_>, _)>::new();
    for (name, node) in found {
        let known = catalog.volumes.0.get(name);
        if known.is_none_or(|it| it.holders.is_empty()) {
            let nodes =
                known.into_iter().flat_map(|it| it.nodes()).chain([*node]).filter(is_possible);
            contested
                .entry(name.clone())
                .or_insert_with(|| (BTreeSet::new(), copies_wanted(name)))
                .0
                .extend(nodes);
        }
    }
    contested.retain(|_, (nodes, wanted)| nodes.len() > *wanted);
    contested
}
