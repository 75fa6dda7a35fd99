//! Counts of what has really happened in a seed. A check proves nothing about a feature whose
//! commands were all refused.

use std::collections::BTreeMap;

/// Starts a line of a seed's output, which gives the counts for the storms.
pub const PREFIX: &str = "during the storms: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Feature {
    /// A run that a tick started has succeeded.
    Tick,
    /// A run was started by `trigger`, or from the queue.
    Trigger,
    /// A sidecar has started beside its main task.
    Sidecar,
    /// A task was stopped because its service was suspended.
    Suspension,
    /// An atomic release of several services has completed.
    AtomicRelease,
    /// One has failed, and all of its services were turned back.
    AtomicRollback,
    /// A one-off task has started.
    OneOff,
    /// A task has started with a rotated secret.
    Rotation,
    /// `admit` has denied a command.
    Denial,
    /// A policy was given a task's signal.
    Signal,
}

impl Feature {
    pub const ALL: [Self; 10] = [
        Self::Tick,
        Self::Trigger,
        Self::Sidecar,
        Self::Suspension,
        Self::AtomicRelease,
        Self::AtomicRollback,
        Self::OneOff,
        Self::Rotation,
        Self::Denial,
        Self::Signal,
    ];
}

#[derive(Clone, Debug, Default)]
pub struct Coverage(BTreeMap<Feature, u32>);

impl Coverage {
    pub fn count(&mut self, feature: Feature) {
        *self.0.entry(feature).or_default() += 1;
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.0.contains_key(&feature)
    }

    pub fn print(&self) {
        let counts = Feature::ALL.map(|it| self.0.get(&it).copied().unwrap_or(0));
        println!("{PREFIX}{counts:?}");
    }

    /// Adds what another process has [printed](Self::print), without the prefix.
    pub fn add_printed(&mut self, counts: &str) {
        let counts: Vec<u32> = serde_json::from_str(counts).unwrap();
        for (feature, count) in Feature::ALL.into_iter().zip(counts).filter(|(_, it)| *it > 0) {
            *self.0.entry(feature).or_default() += count;
        }
    }
}
