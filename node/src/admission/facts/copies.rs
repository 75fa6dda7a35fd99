//! Which nodes have a copy of a volume, and what is in each copy.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_api::{Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, VolumeCopy},
    ids::NodeId,
    text,
};
use mesh_os::clock;
use mesh_wire::{
    peer::{DescribeVolume, IdentifyEngine, MeasureVolumes, TakeInventory},
    volume::{Contents, Measures},
};

use super::{inventory, nothing};
use crate::{agent::remote_session::unless_silent, net::Net};

/// Describing walks the whole tree. A copy that takes longer is described without its age.
const DESCRIBE_TIMEOUT: Duration = Duration::from_secs(20);
const MEASURE_TIMEOUT: Duration = Duration::from_secs(3600);
const ENGINE_TIMEOUT: Duration = Duration::from_secs(10);

/// What the nodes that are not lost said about some volumes.
#[derive(Default)]
pub struct Copies {
    pub found: BTreeSet<VolumeCopy>,
    pub silent: Vec<NodeId>,
}

impl Copies {
    pub fn warning(&self, catalog: &Catalog) -> Option<String> {
        let silent = text::list(self.silent.iter().map(|node| catalog.node_name(*node)));
        (!silent.is_empty()).then(|| {
            format!("{silent} did not list its volumes, so a volume may start empty elsewhere")
        })
    }
}

/// `volumes` has each volume's name, and whether the container engine stores it.
pub async fn find(net: &Arc<Net>, catalog: &Catalog, volumes: &BTreeSet<(String, bool)>) -> Copies {
    let names = |in_engine| -> BTreeSet<_> {
        volumes.iter().filter(|it| it.1 == in_engine).map(|it| it.0.clone()).collect()
    };
    let call = || TakeInventory { volumes: names(true), directories: names(false), ..nothing() };
    let nodes = Vec::from_iter(catalog.nodes.values().filter(|node| !node.is_lost()));
    let asking = Vec::from_iter(nodes.iter().map(|node| inventory(net, node.id, call())));
    let (answers, mut copies) = (join_all(asking).await, Copies::default());
    for (node, answer) in nodes.into_iter().zip(answers) {
        let can_tell = node.has_engine || names(true).is_empty();
        let Some(inventory) = answer.filter(|_| can_tell) else {
            copies.silent.push(node.id);
            continue;
        };
        let held = volumes.iter().filter(|(name, _)| inventory.volumes.contains(name)).cloned();
        let copy = |(name, in_engine)| VolumeCopy { name, in_engine, node: node.id };
        copies.found.extend(held.map(copy));
    }
    copies
}

/// A copy, with its contents if its node answered.
pub struct Described {
    pub copy: VolumeCopy,
    node_name: String,
    contents: Option<Contents>,
}

impl Described {
    pub fn is_empty(&self) -> bool {
        self.contents.is_some_and(|it| it.space.files == 0)
    }
}

impl fmt::Display for Described {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the copy on {} ", self.node_name)?;
        match self.contents {
            None => f.write_str("(age unknown)"),
            Some(_) if self.is_empty() => f.write_str("(empty)"),
            Some(Contents { space, written_at }) => {
                let age = Duration::from_secs(clock::wall().since(written_at).as_secs());
                let (size, age) = (text::bytes(space.bytes), text::duration(age));
                write!(f, "({size}, last written {age} ago, at {written_at})")
            }
        }
    }
}

pub async fn describe(net: &Arc<Net>, catalog: &Catalog, copy: VolumeCopy) -> Described {
    let call = DescribeVolume { name: copy.name.clone(), in_engine: copy.in_engine };
    let contents = net.ask(copy.node, call, DESCRIBE_TIMEOUT).await.ok().flatten();
    Described { node_name: catalog.node_name(copy.node), copy, contents }
}

pub async fn describe_on(
    net: &Arc<Net>,
    catalog: &Catalog,
    (name, in_engine): (&str, bool),
    nodes: BTreeSet<NodeId>,
) -> Vec<Described> {
    let copy = |node| VolumeCopy { name: name.into(), in_engine, node };
    join_all(nodes.into_iter().map(|node| describe(net, catalog, copy(node)))).await
}

pub async fn measure(
    net: &Arc<Net>,
    catalog: &Catalog,
    node: NodeId,
    call: MeasureVolumes,
) -> Result<Measures, Failure> {
    unless_silent(net, node, net.ask(node, call, MEASURE_TIMEOUT)).await.map_err(|error| {
        let node = catalog.node_name(node);
        FailureKind::Refused.because(format!("cannot measure the volumes on {node}: {error:#}"))
    })
}

/// Nodes that share a container engine, as those of `meshnode dev` do, share one copy.
pub async fn count_distinct(net: &Arc<Net>, catalog: &Catalog, copies: &[Described]) -> usize {
    let mut stores = BTreeSet::new();
    for Described { copy, .. } in copies {
        let engine = match copy.in_engine {
            true => identify_engine(net, catalog, copy.node).await.ok(),
            false => None,
        };
        stores.insert(engine.unwrap_or_else(|| copy.node.to_string()));
    }
    stores.len()
}

/// Whether the copy on `node` is the one in use, seen through a shared container engine.
pub async fn is_shared_with_holder(
    net: &Arc<Net>,
    catalog: &Catalog,
    name: &str,
    node: NodeId,
) -> Result<bool, Failure> {
    let volume = catalog.volume(name)?;
    if !volume.in_engine {
        return Ok(false);
    }
    let own = identify_engine(net, catalog, node).await?;
    for &holder in volume.holders.iter().filter(|it| catalog.nodes.contains_key(*it)) {
        if identify_engine(net, catalog, holder).await? == own {
            return Ok(true);
        }
    }
    Ok(false)
}

async fn identify_engine(
    net: &Arc<Net>,
    catalog: &Catalog,
    node: NodeId,
) -> Result<String, Failure> {
    net.ask(node, IdentifyEngine {}, ENGINE_TIMEOUT).await.map_err(|error| {
        let node = catalog.node_name(node);
        FailureKind::Refused
            .because(format!("cannot reach the container engine of {node}: {error:#}"))
    })
}
