//! A bound on connections that have yet to prove themselves.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// When it is full, the oldest has to go. Refusing the newest would let idle connections shut all
/// others out, while a real peer needs its place for just a moment.
pub struct Pool {
    places: Mutex<VecDeque<oneshot::Sender<()>>>,
    size: usize,
}

impl Pool {
    pub fn new(size: usize) -> Self {
        Self { places: Mutex::default(), size }
    }

    /// The result of `work`, unless it loses its place first.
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
