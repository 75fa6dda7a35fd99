//! A limit on connections that have not authenticated yet.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// Evicts the oldest when full. Refusing the newest would let idle connections shut everyone out,
/// while a real peer needs its place only for a moment.
pub struct Pool {
    places: Mutex<VecDeque<oneshot::Sender<()>>>,
    size: usize,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { places: Mutex::default(), size }
    }

    /// Runs `work`, and returns `None` if it is evicted first.
    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (place, is_evicted) = oneshot::channel();
        {
            let mut places = self.places.lock();
            places.retain(|it| !it.is_closed());
            places.push_back(place);
            if places.len() > self.size {
                places.pop_front();
            }
        }
        tokio::select! {
            result = work => Some(result),
            _ = is_evicted => None,
        }
    }
}
