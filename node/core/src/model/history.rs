//! A list that keeps only its newest entries.

use std::{
    collections::{VecDeque, vec_deque},
    ops::{Deref, DerefMut},
    sync::Arc,
};

use serde::{Deserialize, Serialize};

/// Oldest first. Clones share their entries until one of them changes.
///
/// It is not an `imbl::Vector`, whose mutable access reads freed memory after a `pop_front`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct History<T>(Arc<VecDeque<T>>);

impl<T: Clone> History<T> {
    /// Appends `entry`, and drops the oldest entries beyond `limit`.
    pub fn push_bounded(&mut self, entry: T, limit: usize) {
        self.push_back(entry);
        let excess = self.len().saturating_sub(limit);
        self.drain(..excess);
    }

    pub fn last(&self) -> Option<&T> {
        self.back()
    }
}

impl<T> Default for History<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T> Deref for History<T> {
    type Target = VecDeque<T>;

    fn deref(&self) -> &VecDeque<T> {
        &self.0
    }
}

impl<T: Clone> DerefMut for History<T> {
    fn deref_mut(&mut self) -> &mut VecDeque<T> {
        Arc::make_mut(&mut self.0)
    }
}

impl<'a, T> IntoIterator for &'a History<T> {
    type Item = &'a T;
    type IntoIter = vec_deque::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<T> FromIterator<T> for History<T> {
    fn from_iter<I: IntoIterator<Item = T>>(entries: I) -> Self {
        Self(Arc::new(entries.into_iter().collect()))
    }
}
