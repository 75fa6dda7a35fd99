//! Asking the nodes how long a service has been idle.

use std::time::Duration;

use futures::future::join_all;
use mesh_core::{ids::ServiceId, report::Idleness};
use mesh_os::clock;
use mesh_wire::peer::ReadIdleness;

use super::Dependencies;

/// Well below the age at which the planner no longer trusts the answers.
const CALL_TIMEOUT: Duration = Duration::from_secs(1);

/// A node that is silent, but not yet lost, may be serving the service, and so counts as doing so.
pub async fn gather(
    service: ServiceId,
    Dependencies { net, replica, .. }: Dependencies,
) -> Idleness {
    let (catalog, at) = (replica.catalog(), clock::wall());
    let nodes = catalog.nodes.values().filter(|it| !it.is_lost());
    let calls = nodes.map(|it| net.call(it.id, ReadIdleness { service }, CALL_TIMEOUT));
    let answers = join_all(calls).await.into_iter();
    let idle_for = answers.filter_map(|it| it.unwrap_or(Some(Duration::ZERO))).min();
    Idleness { at, idle_for: idle_for.unwrap_or(Duration::from_millis(at.0)) }
}
