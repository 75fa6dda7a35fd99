//! Whether a node is well.

use super::{Health, HealthProblem, HealthState};
use crate::{
    catalog::{Catalog, RecordedProblems, Subject, state},
    model::{AlertKind, Node, Presence},
    text,
    time::Timestamp,
};

/// A disk is full with under a twentieth of it free, or on a large disk under this much.
const ENOUGH_SPACE: u64 = 5 << 30;

/// A filesystem that holds a node's data, or its engine's.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    pub path: String,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// 0 on a filesystem that has no fixed number.
    pub total_inodes: u64,
    pub free_inodes: u64,
}

impl Disk {
    /// Completes "the disk has …". One that `was_full` needs a margin, so that it does not flap.
    pub fn shortage(&self, was_full: bool) -> Option<String> {
        let with_margin = |least: u64| if was_full { least + least / 4 } else { least };
        if self.free_bytes < with_margin((self.total_bytes / 20).min(ENOUGH_SPACE)) {
            let [free, total] = [self.free_bytes, self.total_bytes].map(text::bytes);
            return Some(format!("{free} of {total} free"));
        }
        (self.free_inodes < with_margin(self.total_inodes / 100))
            .then(|| format!("{} of {} inodes free", self.free_inodes, self.total_inodes))
    }
}

/// The problems that a node records about itself.
pub fn of_host(
    node: &Node,
    disks: &[Disk],
    recorded: &RecordedProblems,
    now: Timestamp,
) -> Vec<HealthProblem> {
    let (name, was_full) = (node.name(), recorded.contains_key(&AlertKind::DiskFull));
    let full = disks.iter().find_map(|it| {
        let (path, shortage) = (&it.path, it.shortage(was_full)?);
        let message = format!("the disk of {path} on node {name} is nearly full, with {shortage}");
        Some(HealthProblem::new(AlertKind::DiskFull, message))
    });
    full.into_iter().chain(lost_engine(node).or(flapping(node, now))).collect()
}

fn lost_engine(node: &Node) -> Option<HealthProblem> {
    (node.profile.has_engine && !node.has_engine).then(|| {
        let message = format!("node {} cannot reach its container engine", node.name());
        HealthProblem::new(AlertKind::NodeDegraded, message)
    })
}

fn flapping(node: &Node, now: Timestamp) -> Option<HealthProblem> {
    (now < node.flaps.quarantined_until()).then(|| {
        let name = node.name();
        let message =
            format!("node {name} keeps leaving and returning, so it gets no new tasks for now");
        HealthProblem::new(AlertKind::NodeDegraded, message)
    })
}

/// `is_heard` is whether gossip reports the node as alive.
pub fn of_node(catalog: &Catalog, node: &Node, is_heard: bool, now: Timestamp) -> Health {
    let (name, recorded) = (node.name(), catalog.problems.of(&Subject::Node(node.id)));
    if let Presence::Lost { since, .. } = node.presence {
        let down = text::list(state::services_down_without(catalog, node.id));
        let down = if down.is_empty() { down } else { format!("; down because of it: {down}") };
        let lost = HealthProblem::new(AlertKind::NodeLost, format!("node {name} is lost{down}"));
        return Health::new(
            [HealthProblem { since: Some(since), ..lost }],
            HealthState::Down,
            recorded,
        );
    }
    let rebooting = format!("node {name} is rebooting or shutting down");
    let problems = [
        HealthProblem::as_recorded(AlertKind::DiskFull, recorded),
        lost_engine(node),
        node.shutdown.map(|_| HealthProblem::new(AlertKind::NodeDegraded, rebooting)),
        flapping(node, now),
    ];
    let otherwise = if is_heard { HealthState::Ok } else { HealthState::Unknown };
    Health::new(problems.into_iter().flatten(), otherwise, recorded)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_disk_is_full_by_its_share_unless_it_is_large_or_by_its_inodes() {
        let disk = |total: u64, free: u64| Disk {
            total_bytes: total << 20,
            free_bytes: free << 20,
            ..Disk::default()
        };
        assert_eq!(disk(1000, 49).shortage(false).unwrap(), "49.0 MiB of 1000.0 MiB free");
        assert_eq!(disk(1000, 55).shortage(false), None);
        assert!(disk(1000, 55).shortage(true).is_some());
        assert_eq!(disk(1_000_000, 6000).shortage(false), None);
        let no_inodes = Disk { total_inodes: 1000, free_inodes: 9, ..disk(1000, 900) };
        assert_eq!(no_inodes.shortage(false).unwrap(), "9 of 1000 inodes free");
    }
}
