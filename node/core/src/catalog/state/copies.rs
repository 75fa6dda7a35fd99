//! Which of a volume's copies may be deleted, or chosen as its home.

use std::collections::BTreeSet;

use super::{
    Catalog, Result,
    moves::{refuse_if_moving, tasks_using},
    refuse,
    sidecars::volume_borrower,
    volumes::{Volume, volume_users},
};
use crate::{ids::NodeId, model::Service, text};

/// A volume that may be deleted.
pub fn unused_volume<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a Volume> {
    if let Some(users) = volume_users(catalog).get(name) {
        let users = text::list(users.iter().map(|service| &service.name));
        refuse!("volume {name} is used by {users}");
    }
    refuse_if_moving(catalog, name)?;
    catalog.volume(name)
}

/// The nodes whose copies of a volume no task is placed with, if it is in use elsewhere.
pub fn spare_copies<'a>(catalog: &'a Catalog, name: &str) -> Result<&'a BTreeSet<NodeId>> {
    refuse_if_moving(catalog, name)?;
    let volume = catalog.volume(name)?;
    if volume.holders.is_empty() {
        refuse!(
            "no task has been placed with any copy of {name}, so none is spare; `meshnode volume \
             rm {name}` deletes them all"
        );
    }
    Ok(&volume.copies)
}

/// The services that may be using `node`'s copy of a volume, through `volumes_from` too.
pub fn users_of_copy<'a>(catalog: &'a Catalog, name: &str, node: NodeId) -> Vec<&'a Service> {
    let mounting = tasks_using(catalog, &[name.into()].into(), node).into_iter().map(|(it, _)| it);
    let declaring = volume_users(catalog).remove(name).unwrap_or_default();
    let borrowing = declaring.into_iter().filter_map(|it| volume_borrower(catalog, it));
    let is_there = |it: &&Service| it.placements().any(|(.., at)| at == Some(node));
    mounting.chain(borrowing.filter(is_there)).collect()
}

/// Whether `node`'s copy of a volume could become its home.
pub fn check_copy_choice(catalog: &Catalog, name: &str, node: NodeId) -> Result<()> {
    refuse_if_moving(catalog, name)?;
    if catalog.is_out_of_reach(node) {
        refuse!("node {} is lost; choose a node that is running", catalog.node_name(node));
    }
    let home = catalog.volumes.0.get(name).and_then(|it| it.home).filter(|home| *home != node);
    let Some(home) = home.and_then(|id| catalog.nodes.get(&id)) else { return Ok(()) };
    let users = text::list(users_of_copy(catalog, name, home.id).iter().map(|it| &it.name));
    if !home.is_lost() && !users.is_empty() {
        refuse!(
            "volume {name} is in use on {} by {users}; stop that with `meshnode suspend`, or move \
             the data with `meshnode volume move`",
            home.name()
        );
    }
    for service in volume_users(catalog).remove(name).unwrap_or_default() {
        if let Some(path) = service.target().data_paths().next() {
            refuse!(
                "{} also keeps data in {path} on {}, which is not a volume and would stay behind; \
                 if that host is gone for good, run `meshnode node rm --force {1}` first",
                service.name,
                home.name()
            );
        }
    }
    Ok(())
}
