//! The listing of volumes, with their sizes, backups and standby copies.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use axum::response::Response;
use futures::future::join_all;
use mesh_api::{SetAsideView, VolumeBackupView, VolumeView};
use mesh_core::{
    catalog::{
        Catalog, Location, Volume, state,
        view::backups::{self, Source, Timetable},
    },
    codec::Feature,
    ids::NodeId,
    model::Service,
};
use mesh_os::clock;
use mesh_wire::peer::ReadDataSizes;

use super::{standbys, view::Reader};
use crate::agent::standby::read_statuses;

const SIZE_TIMEOUT: Duration = Duration::from_secs(1);

pub async fn list(reader: Reader) -> Response {
    let view = reader.view().await;
    let catalog = &view.catalog;
    let sources = backups::sources(catalog);
    // A replicated volume is backed up from one slot, but each slot has its own size and node.
    let paths = sources.iter().filter(|it| matches!(it.location, Location::HostPath(_)));
    let mut places = Vec::from_iter(backups::volume_sources(catalog).into_values());
    places.extend(paths.cloned());
    let mut places_by_name = BTreeMap::<&String, Vec<&Source>>::new();
    places.iter().for_each(|it| places_by_name.entry(&it.name).or_default().push(it));
    let (sizes, statuses) =
        tokio::join!(sizes(&reader, catalog, &places), read_statuses(&reader.net, catalog, None));
    let users = state::volume_users(catalog);
    let mut by_name = BTreeMap::<&String, Vec<&Source>>::new();
    sources.iter().for_each(|it| by_name.entry(&it.name).or_default().push(it));
    let mut set_aside = BTreeMap::<&String, Vec<SetAsideView>>::new();
    for (name, volume) in &catalog.volumes.0 {
        match volume.set_aside_from.as_ref().filter(|it| catalog.volumes.0.contains_key(*it)) {
            Some(of) => set_aside.entry(of).or_default().extend(
                volume
                    .nodes()
                    .map(|it| SetAsideView { name: name.clone(), node: catalog.node_name(it) }),
            ),
            None => drop(by_name.entry(name).or_default()),
        }
    }
    let rows = by_name.into_iter().map(|(name, sources)| {
        let path = sources.iter().find_map(|it| match &it.location {
            Location::HostPath(path) => Some(path),
            Location::Volume { .. } => None,
        });
        let of_path =
            || Volume { holders: sources.iter().map(|it| it.node).collect(), ..Volume::default() };
        let volume = catalog.volumes.0.get(name).cloned().unwrap_or_else(of_path);
        let mut set_aside = set_aside.remove(name).unwrap_or_default();
        // Such a node has two unused copies, and both need naming.
        let copies = volume
            .copies
            .iter()
            .map(|it| SetAsideView { name: name.clone(), node: catalog.node_name(*it) });
        set_aside.extend(Vec::from_iter(
            copies.filter(|copy| set_aside.iter().any(|it| it.node == copy.node)),
        ));
        let mut unused_copies =
            Vec::from_iter(volume.copies.iter().map(|it| catalog.node_name(*it)));
        for SetAsideView { node, .. } in &set_aside {
            unused_copies.extend((!unused_copies.contains(node)).then(|| node.clone()));
        }
        let mounts_path =
            |it: &&Arc<Service>| sources.iter().any(|source| source.is_used_by(it.id));
        let used_by = match path {
            Some(_) => catalog
                .services_by_name()
                .filter(mounts_path)
                .map(|it| it.name.to_string())
                .collect(),
            None => users.get(name).into_iter().flatten().map(|it| it.name.to_string()).collect(),
        };
        // A global service's data on a lost node is not waited for.
        let is_current = |it: &Source| !catalog.is_out_of_reach(it.node);
        let current =
            sources.iter().filter(|it| is_current(it) || !sources.iter().any(|it| is_current(it)));
        let timetables = Vec::from_iter(current.filter_map(|it| Timetable::of(catalog, it)));
        let size = |it: &&Source| {
            let last = || Some(Timetable::of(catalog, it)?.record.last.as_ref()?.size.bytes);
            sizes.get(&(it.node, &it.location)).copied().or_else(last)
        };
        let places = places_by_name.remove(name).unwrap_or_default();
        let arriving = state::move_of(catalog, path.unwrap_or(name));
        let set = catalog.standbys.of_volume(name);
        VolumeView {
            name: name.clone(),
            nodes: volume.holders.iter().map(|node| catalog.node_name(*node)).collect(),
            unused_copies,
            used_by,
            lost: places.iter().any(|it| !it.is_per_node && catalog.is_out_of_reach(it.node)),
            moving_to: arriving
                .filter(|it| it.restore.is_none())
                .map(|it| catalog.node_name(it.to)),
            restoring: arriving.is_some_and(|it| it.restore.is_some()),
            path: path.cloned(),
            bytes: places.iter().filter_map(size).reduce(u64::saturating_add),
            // Of the node that is furthest behind.
            last_backup_at: timetables.iter().map(Timetable::newest).min().flatten(),
            backup: describe_backups(catalog, &sources, &timetables),
            set_aside,
            standbys: set.map(|it| standbys::describe(catalog, it, &statuses)).unwrap_or_default(),
            standbys_behind: set.and_then(|it| it.behind.clone()),
        }
    });
    view.reply(Vec::from_iter(rows))
}

fn describe_backups(
    catalog: &Catalog,
    sources: &[&Source],
    timetables: &[Timetable],
) -> VolumeBackupView {
    let passed = |it: &Timetable| {
        it.record.verifications.iter().rfind(|it| it.error.is_none()).map(|it| it.at)
    };
    VolumeBackupView {
        enabled: sources.iter().any(|it| it.policy.enabled),
        has_target: catalog.backups.target.is_some(),
        next_at: timetables.iter().filter_map(|it| it.next_backup(clock::wall())).min(),
        verified_at: timetables.iter().map(passed).min().flatten(),
        problems: timetables.iter().flat_map(|it| it.problems(clock::wall())).collect(),
    }
}

async fn sizes<'a>(
    reader: &Reader,
    catalog: &Catalog,
    sources: &'a [Source],
) -> BTreeMap<(NodeId, &'a Location), u64> {
    let can_answer = |id| {
        catalog
            .nodes
            .get(id)
            .is_some_and(|it| !it.is_lost() && it.profile.supports(Feature::Backups))
    };
    let mut by_node = BTreeMap::<NodeId, Vec<&Location>>::new();
    for source in sources.iter().filter(|it| can_answer(&it.node)) {
        by_node.entry(source.node).or_default().push(&source.location);
    }
    let ask = |(node, locations): (NodeId, Vec<&'a Location>)| async move {
        let call = ReadDataSizes { locations: locations.iter().copied().cloned().collect() };
        let sizes = reader.net.call(node, call, SIZE_TIMEOUT).await.unwrap_or_default();
        Vec::from_iter(
            locations.into_iter().zip(sizes).filter_map(|(it, size)| Some(((node, it), size?))),
        )
    };
    join_all(Vec::from_iter(by_node.into_iter().map(ask))).await.into_iter().flatten().collect()
}
