//! A failover that a person asks for. `max_loss` and the policies have no say in it.

use std::{sync::Arc, time::Duration};

use mesh_api::{Changed, FailOver, FailoverView, Failure, FailureKind};
use mesh_core::{
    catalog::{Catalog, Command, StandbyCommand, UsableCopy, view::standby::ManualFailover},
    ids::{NodeId, StandbyId},
    membership::RESTART_GRACE,
    model::Presence,
    text,
    time::millis,
};
use mesh_wire::peer::ReadStandbyCopies;
use tokio::time::{Instant, sleep};

use super::moves;
use crate::{
    admission::Admission,
    agent::standby::read_statuses,
    catalog::{proposal, write_deadline},
};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const PING_TIMEOUT: Duration = Duration::from_secs(1);
/// Beyond the home's own timeouts: for an election, and for the standbys to report.
const ALLOWANCE: Duration = Duration::from_secs(15);

enum Way {
    Move(NodeId),
    Copy(StandbyId, UsableCopy),
}

pub async fn fail_over(
    admission: &Admission,
    name: &str,
    request: FailOver,
) -> Result<FailoverView, Failure> {
    let (catalog, way) = await_way(admission, name, &request).await?;
    let (to, copy) = match way {
        Way::Move(to) => (to, None),
        Way::Copy(_, it) => (it.node, Some(it.copy)),
    };
    let (to, loss_seconds) =
        (catalog.node_name(to), copy.map_or(0, |it| millis(it.loss).div_ceil(1000)));
    if let Some(most) = request.max_loss_seconds.filter(|it| loss_seconds > *it) {
        return Err(FailureKind::Refused.because(format!(
            "the copy of volume {name} on {to} is missing up to {loss_seconds}s of writes, and \
             you accepted {most}s; nothing was changed"
        )));
    }
    let Changed { services, warnings, index, .. } = match way {
        _ if request.dry_run => Changed::default(),
        Way::Move(_) => moves::begin(admission, name, &to).await?,
        Way::Copy(set, UsableCopy { offer, node, .. }) => {
            let command = Command::Standby(set, StandbyCommand::FailOver { offer, by_hand: true });
            let failing_over = async {
                admission.commit_late(admission.check(&catalog, proposal(command)).await?).await
            };
            match failing_over.await {
                Ok(changed) => changed,
                // The standby may have acted on its policy's answer at the same moment.
                Err(_) if has_home(admission, name, node).await? => {
                    moves::begin(admission, name, &to).await?
                }
                Err(failure) => return Err(failure),
            }
        }
    };
    let set = ManualFailover::set_of(&catalog, name)?;
    let (volumes, from) = (set.volumes.iter().cloned().collect(), catalog.node_name(set.home));
    let copied_at = copy.map(|it| it.at);
    Ok(FailoverView { volumes, from, to, copied_at, loss_seconds, services, warnings, index })
}

async fn has_home(admission: &Admission, name: &str, node: NodeId) -> Result<bool, Failure> {
    Ok(admission.replica.fresh(write_deadline()).await?.volume(name)?.home == Some(node))
}

/// A person may well ask before the mesh has noticed that the home is gone.
async fn await_way(
    admission: &Admission,
    name: &str,
    request: &FailOver,
) -> Result<(Arc<Catalog>, Way), Failure> {
    let (began, mut grace) = (Instant::now(), Duration::ZERO);
    let mut first_home = None;

    loop {
        let catalog = admission.replica.fresh(write_deadline()).await?;
        let node = request.node.as_ref().map(|it| catalog.find_node(it)).transpose()?;
        let (set, node) = (ManualFailover::set_of(&catalog, name)?.clone(), node.map(|it| it.id));
        // If it has failed over by itself meanwhile, it must not be moved on.
        let has_moved = *first_home.get_or_insert(set.home) != set.home;
        let node = node.or(has_moved.then_some(set.home));
        let awaited = match ManualFailover::of(&catalog, &set, node)? {
            ManualFailover::Ready(copy) => return Ok((catalog, Way::Copy(set.id, copy))),
            ManualFailover::AwaitsLease(copy) if request.dry_run => {
                return Ok((catalog, Way::Copy(set.id, copy)));
            }
            ManualFailover::AwaitsLease(_) => "still has a lease",
            ManualFailover::AwaitsOffers => "is lost, and its standbys have not reported yet",
            ManualFailover::HomeIsNotLost => {
                if admission.net.call(set.home, ReadStandbyCopies {}, PING_TIMEOUT).await.is_ok() {
                    let statuses = read_statuses(&admission.net, &catalog, Some(set.home)).await;
                    let age = |it: &NodeId| Some((statuses.get(&(set.id, *it))?.age?, *it));
                    let newest = set.nodes.iter().filter_map(age).min().map(|(_, it)| it);
                    let to = node.or(newest).or(set.nodes.first().copied());
                    return Ok((catalog, Way::Move(to.unwrap_or(set.home))));
                }
                "does not answer, but does not count as lost yet"
            }
        };
        let home = catalog.nodes.get(&set.home);
        let patience = home.map_or(Duration::ZERO, |it| it.profile.failure_timeout + it.lease);
        if home.is_some_and(|it| it.presence == Presence::Away) {
            grace = RESTART_GRACE;
        }
        if began.elapsed() > grace + patience + ALLOWANCE {
            let (volumes, home) = (text::list(&set.volumes), catalog.node_name(set.home));
            return Err(FailureKind::Refused.because(format!(
                "volume {volumes} cannot fail over yet, because {home} {awaited}; check `meshnode \
                 nodes`, and try again"
            )));
        }
        sleep(POLL_INTERVAL).await;
    }
}
