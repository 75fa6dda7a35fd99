//! What the reconciler shares with its callers: their requests, and the result of its last pass.

use std::{net::Ipv4Addr, sync::Arc};

use mesh_core::{ids::Index, routes::Overlay};
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use super::{failure::SetupError, tunnel::Mode};
use crate::catalog::Replica;

pub struct State {
    pub replica: Arc<Replica>,
    /// Counts the requests for a pass.
    pub requested: watch::Sender<u64>,
    pub applied: watch::Sender<Applied>,
    /// Until then the tunnel stays up for a test, even if encryption is off.
    pub trial_ends: Mutex<Option<Instant>>,
    pub leave: Notify,
}

#[derive(Default)]
pub struct Applied {
    /// The request count and the catalog index that the pass started from.
    pub request: u64,
    pub index: Index,
    /// `None` if this node does not belong on the container network.
    pub overlay: Option<Result<Overlay, SetupError>>,
    pub name_server: Option<Ipv4Addr>,
    pub tunnel: TunnelState,
    pub has_left: bool,
}

#[derive(Clone, Default)]
pub struct TunnelState {
    pub mode: Mode,
    /// Why the tunnel is not in that mode.
    pub failure: Option<SetupError>,
}

impl State {
    pub fn new(replica: Arc<Replica>) -> Self {
        let (requested, applied, trial_ends, leave) = Default::default();
        Self { replica, requested, applied, trial_ends, leave }
    }

    pub fn request_pass(&self) {
        self.requested.send_modify(|count| *count += 1);
    }

    /// Waits until the routes reflect everything that this node knows now.
    pub async fn settle(&self) {
        let (request, index) = (*self.requested.borrow(), self.replica.catalog().index);
        let is_settled = |it: &Applied| it.has_left || it.request >= request && it.index >= index;
        let _ = self.applied.subscribe().wait_for(is_settled).await;
    }
}
