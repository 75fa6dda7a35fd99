//! Recording that the mesh had no quorum, once it has one again. A file's modification time says
//! when this node last saw one, so that a power cut is measured too.

use std::{fs::File, sync::Arc, time::Duration};

use mesh_core::{
    catalog::{Command, HealthCommand},
    codec::Feature,
    ids::NodeId,
    text,
};
use mesh_os::{clock, data_dir::DataDir};
use tokio::{task::spawn_blocking, time::sleep};

use crate::catalog::Replica;

const NOTE_INTERVAL: Duration = Duration::from_secs(10);

pub async fn keep_noting_quorum(replica: Arc<Replica>, data: DataDir) {
    loop {
        let last_beat = *replica.last_beat.lock();
        if replica.leads_a_quorum()
            || last_beat.is_some_and(|(_, at)| clock::monotonic().since(at) < NOTE_INTERVAL / 2)
        {
            let path = data.last_quorum();
            let _ = spawn_blocking(|| File::create(path)).await;
        }
        sleep(NOTE_INTERVAL).await;
    }
}

/// How long ago an earlier daemon last saw a quorum. Zero if none has.
pub fn since_noted_quorum(data: &DataDir) -> Duration {
    let noted_at = data.last_quorum().metadata().and_then(|it| it.modified());
    let age = noted_at.ok().and_then(|it| it.elapsed().ok()).unwrap_or_default();
    // On average, it lasted half an interval longer.
    age.saturating_sub(NOTE_INTERVAL / 2)
}

/// A former leader that returns seems to lead for a moment, so a quorum must confirm it first.
pub async fn record(replica: Arc<Replica>, leader: NodeId, length: Duration) {
    let term = || replica.metrics.borrow().current_term;
    let own_term = term();
    while term() == own_term {
        if let Ok(catalog) = replica.confirmed().await {
            tracing::warn!("the mesh had no quorum for about {}", text::seconds(length));
            if catalog.has(Feature::Health) {
                let outage = HealthCommand::Outage { leader, length };
                let _ = replica.write(Command::Health(outage)).await;
            }
            return;
        }
        sleep(replica.timing.heartbeat).await;
    }
}
