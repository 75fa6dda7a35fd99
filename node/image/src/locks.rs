//! One lock for each digest.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use mesh_core::ids::Digest;
use tokio::sync::{Mutex, OwnedMutexGuard};

#[derive(Clone, Default)]
pub struct Locks(Arc<parking_lot::Mutex<BTreeMap<Digest, Weak<Mutex<()>>>>>);

impl Locks {
    pub fn take(&self, digest: Digest) -> impl Future<Output = OwnedMutexGuard<()>> + use<> {
        let mut locks = self.0.lock();
        locks.retain(|_, lock| lock.strong_count() > 0);
        let lock = locks.get(&digest).and_then(Weak::upgrade).unwrap_or_default();
        locks.insert(digest, Arc::downgrade(&lock));
        lock.lock_owned()
    }
}
