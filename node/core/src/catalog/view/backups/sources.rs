//! The local data that can be backed up, and the tasks that write to it.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{
        BackupKey, Catalog, Location, Rejection, Result, refuse, state,
        view::{previews, replication},
    },
    ids::{NodeId, RevisionNo, ServiceId, SlotNo, TaskId},
    model::{BackupPolicy, Mount, MountSource, Node, Scale, Service, Template},
};

/// One node's copy of a volume, or a host path whose service asks for backups.
#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub name: String,
    pub node: NodeId,
    /// Other nodes have data of their own under this name.
    pub is_per_node: bool,
    pub location: Location,
    pub policy: BackupPolicy,
    /// The slots that mount it.
    pub users: BTreeSet<(ServiceId, SlotNo)>,
}

impl Source {
    pub fn key(&self) -> BackupKey {
        match self.is_per_node {
            true => BackupKey::OnNode(self.name.clone(), self.node),
            false => BackupKey::Volume(self.name.clone()),
        }
    }

    pub fn is_used_by(&self, service: ServiceId) -> bool {
        self.users.iter().any(|(it, _)| *it == service)
    }
}

/// Every source by name, including those whose policy turns backups off.
pub fn sources(catalog: &Catalog) -> Vec<Source> {
    let mut volumes = volume_sources(catalog);
    let mut paths = BTreeMap::<(String, NodeId), Source>::new();
    for service in catalog.services_by_name().filter(|it| has_local_data(it)) {
        let places = places_of(service);
        let nodes = BTreeSet::from_iter(places.iter().map(|(_, node)| *node));
        let is_per_node = nodes.len() > 1 || service.scale == Scale::Global;
        for (slot, node) in places {
            for volume in service.templates_in_use().flat_map(|it| it.local_volumes()) {
                let name = match catalog.nodes.get(&node) {
                    Some(node) => volume.name_at(slot, node),
                    None => volume.name_in(slot),
                };
                let Some(source) = volumes.get_mut(&(name, node)) else { continue };
                source.users.insert((service.id, slot));
                if let Some(policy) = service.settings.backups.get(&volume.name) {
                    source.policy = policy.clone();
                }
            }
            for (mount, path, policy) in backed_up_paths(service) {
                let new = || Source {
                    name: name_of_path(service, mount),
                    node,
                    is_per_node,
                    location: Location::HostPath(path.clone()),
                    policy: policy.clone(),
                    users: BTreeSet::new(),
                };
                paths
                    .entry((path.clone(), node))
                    .or_insert_with(new)
                    .users
                    .insert((service.id, slot));
            }
        }
    }
    for service in catalog.services.values() {
        keep_one_copy(catalog, service, &mut volumes);
    }
    for source in volumes.values_mut().filter(|it| it.users.is_empty()) {
        if let Some(policy) = policy_when_idle(catalog, &source.name) {
            source.policy = policy.clone();
        }
    }
    let mut all = Vec::from_iter(volumes.into_values().chain(paths.into_values()));
    all.sort_by(|a, b| (&a.name, a.node).cmp(&(&b.name, b.node)));
    all
}

/// A replicated volume is backed up once, under the first slot's name, from whichever slot suits.
fn keep_one_copy(
    catalog: &Catalog,
    service: &Service,
    sources: &mut BTreeMap<(String, NodeId), Source>,
) {
    let Some(chosen) = replication::backup_slot(catalog, service) else { return };
    for volume in service.target().local_volumes().filter(|it| it.is_per_slot()) {
        let others = service.homes.keys().filter(|it| **it != chosen);
        let others = BTreeSet::from_iter(others.map(|slot| volume.name_in(*slot)));
        sources.retain(|(name, _), _| !others.contains(name));
        let own = volume.name_in(chosen);
        for (_, source) in sources.iter_mut().filter(|((name, _), _)| *name == own) {
            source.name = volume.name_in(1);
        }
    }
}

fn has_local_data(service: &Service) -> bool {
    !service.settings.backups.is_empty()
        || service.templates_in_use().any(|it| it.local_volumes().next().is_some())
}

/// Each slot with a node that has, or had, its data.
fn places_of(service: &Service) -> BTreeSet<(SlotNo, NodeId)> {
    let is_homeless = |slot| !service.homes.contains_key(&slot);
    let tasks = service.tasks.values().filter(|it| is_homeless(it.slot));
    let placed = tasks.filter_map(|it| Some((it.slot, it.node?)));
    service.homes.iter().map(|(slot, node)| (*slot, *node)).chain(placed).collect()
}

/// Every volume where it is in use, by name and node, with no users and the default policy.
pub fn volume_sources(catalog: &Catalog) -> BTreeMap<(String, NodeId), Source> {
    let (mut all, expiring) = (BTreeMap::new(), previews::expiring_volumes(catalog));
    for (name, volume) in catalog.volumes.0.iter().filter(|(_, it)| it.set_aside_from.is_none()) {
        let is_per_node = volume.home.is_none() && !volume.holders.is_empty();
        let nodes = match is_per_node {
            true => volume.holders.clone(),
            false => state::home_of(catalog, name).into_iter().collect(),
        };
        for node in nodes {
            let location = Location::Volume { name: name.clone(), in_engine: volume.in_engine };
            let policy =
                BackupPolicy { enabled: !expiring.contains(&**name), ..Default::default() };
            let (name, users) = (name.clone(), BTreeSet::new());
            all.insert(
                (name.clone(), node),
                Source { name, node, is_per_node, location, policy, users },
            );
        }
    }
    all
}

/// For a volume that no placed slot mounts.
fn policy_when_idle<'a>(catalog: &'a Catalog, name: &str) -> Option<&'a BackupPolicy> {
    let declared = catalog.services_by_name().find_map(|service| {
        let volume =
            service.target().local_volumes().find(|it| state::may_be_equal(&it.name, name));
        Some(service.settings.backups.get(&volume?.name))
    });
    let recorded = || catalog.volumes.0.get(name)?.backup.as_ref();
    declared.unwrap_or_else(recorded)
}

fn backed_up_paths(service: &Service) -> impl Iterator<Item = (&Mount, &String, &BackupPolicy)> {
    service.target().mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Bind { path, .. } if !mount.read_only && !mount.shared => {
            Some((mount, path, service.settings.backups.get(path).filter(|it| it.enabled)?))
        }
        _ => None,
    })
}

/// `shop_db_var-lib-data`, for a host path that `shop/db` mounts at `/var/lib/data`.
fn name_of_path(service: &Service, mount: &Mount) -> String {
    let is_kept = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
    let place = mount.target.trim_matches('/').replace(|c| !is_kept(c), "-");
    let name = format!("{}_{}_{place}", service.name.project, service.name.name);
    name.chars().take(200).collect()
}

/// Refuses a backed-up host path whose name is also that of other data, whose backups would mix.
pub fn refuse_name_clashes(catalog: &Catalog) -> Result<()> {
    let mut paths = BTreeMap::new();
    for service in catalog.services.values().filter(|it| !it.settings.backups.is_empty()) {
        for (mount, path, _) in backed_up_paths(service) {
            let name = name_of_path(service, mount);
            let mut declared = catalog.services.values().flat_map(|it| it.target().local_volumes());
            let is_volume = catalog.volumes.0.contains_key(&name)
                || declared.any(|it| state::may_be_equal(&it.name, &name));
            if is_volume || paths.insert(name.clone(), path).is_some_and(|other| other != path) {
                refuse!(
                    "the backups of a bind mount of {} are named {name}, which a volume or another \
                     mount is too; rename the volume, or change the mount's target",
                    service.name
                );
            }
        }
    }
    Ok(())
}

/// The sources called `name`: one, unless each of several nodes has its own.
pub fn sources_named(catalog: &Catalog, all: &[Source], name: &str) -> Result<Vec<Source>> {
    let named = Vec::from_iter(all.iter().filter(|it| it.name == name).cloned());
    if !named.is_empty() {
        return Ok(named);
    }
    if let Some((service, slot)) = state::replicated_slot(catalog, name) {
        let mut volumes = service.target().local_volumes();
        let first = volumes.find(|it| it.name_in(slot) == name).map(|it| it.name_in(1));
        refuse!("{name} is one copy of {}; give that name", first.unwrap_or_default());
    }
    Err(Rejection::Refused(match &*catalog.volume(name)?.set_aside_from {
        Some(of) => {
            format!("{name} holds files that were set aside from {of}, and is not backed up")
        }
        None => format!(
            "several nodes have a volume {name}; choose one with `meshnode volume use {name} NODE`"
        ),
    }))
}

/// Splits `sources` into the sets that must show one instant, because a task mounts them together.
pub fn sets(sources: impl IntoIterator<Item = Source>) -> Vec<Vec<Source>> {
    let mut sets = Vec::<Vec<Source>>::new();
    for source in sources {
        let is_with = |it: &Source| it.node == source.node && !it.users.is_disjoint(&source.users);
        let mut joined = Vec::from_iter(sets.extract_if(.., |it| it.iter().any(is_with)).flatten());
        joined.push(source);
        sets.push(joined);
    }
    sets
}

/// A task that may be writing to some data.
pub struct Writer<'a> {
    pub service: &'a Service,
    pub task: TaskId,
    pub slot: SlotNo,
    pub template: &'a Template,
}

/// The tasks and one-off tasks on `node` that can write to any of `locations`.
pub fn writers<'a>(catalog: &'a Catalog, node: &Node, locations: &[Location]) -> Vec<Writer<'a>> {
    let keys = BTreeSet::from_iter(locations.iter().map(|it| it.key().clone()));
    let on_node = |service: &'a Service| {
        let tasks =
            service.tasks.values().filter(|it| it.node == Some(node.id) && it.end.is_none());
        let one_offs = service.one_offs.iter().filter(|(_, it)| it.node == node.id);
        let all = tasks.map(|it| (it.id, it.slot, it.revision));
        let all = all.chain(one_offs.map(|(id, it)| (*id, it.slot, it.revision)));
        all.map(move |(task, slot, revision): (_, _, RevisionNo)| Writer {
            service,
            task,
            slot,
            template: service.template(revision),
        })
    };
    let writes = |it: &Writer| {
        let mut writable = it.template.clone();
        writable.mounts.retain(|it| !it.read_only);
        state::mounts_any(&writable, it.slot, node, &keys)
    };
    let everyone = catalog.services.values().flat_map(|it| on_node(it));
    let (mut found, mut others): (Vec<_>, Vec<_>) = everyone.partition(writes);
    // A sidecar gets its lenders' volumes, and may lend them on.
    loop {
        let borrows = |it: &mut Writer| {
            let mut lenders = it.template.sidecar().into_iter().flat_map(|it| &it.volumes_from);
            let project = &it.service.name.project;
            lenders.any(|(lender, read_only)| {
                let mut names = found.iter().map(|it| &it.service.name);
                !read_only && names.any(|it| (&it.project, &it.name) == (project, lender))
            })
        };
        let borrowers = Vec::from_iter(others.extract_if(.., borrows));
        if borrowers.is_empty() {
            return found;
        }
        found.extend(borrowers);
    }
}
