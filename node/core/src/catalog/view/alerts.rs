//! When the cause of an alert has ended.

use super::replication::survives_a_loss;
use crate::{
    catalog::{BackupRecord, Catalog, HostCertificate, StandbyStage, Subject},
    ids::RequestId,
    model::{AlertKind, Phase, Role, RolloutState, Service, TaskState},
};

/// The alerts that are due to be resolved. One whose subject is gone is among them.
pub fn ended(catalog: &Catalog) -> impl Iterator<Item = (Subject, AlertKind, RequestId)> {
    let unresolved = catalog.webhooks.unresolved.by_cause.iter();
    let ended = unresolved.filter(|((subject, kind), _)| !lasts(catalog, subject, *kind));
    ended.map(|((subject, kind), alert)| (subject.clone(), *kind, alert.id))
}

fn lasts(catalog: &Catalog, subject: &Subject, kind: AlertKind) -> bool {
    if catalog.problems.of(subject).contains_key(&kind) {
        return true;
    }
    match subject {
        Subject::Service(id) => {
            catalog.services.get(id).is_some_and(|it| lasts_in_service(catalog, it, kind))
        }
        Subject::Node(id) => {
            kind == AlertKind::NodeLost && catalog.nodes.get(id).is_some_and(|it| it.is_lost())
        }
        Subject::Project(project) => catalog.services_of(project).any(|it| is_rolling_back(it)),
        Subject::Certificate(host) => {
            catalog.certificates.hosts.get(host).is_some_and(|it| lacks_certificate(it))
        }
        Subject::Backups(key) => {
            let record = catalog.backups.records.get(key);
            catalog.backups.target.is_some() && record.is_some_and(|it| lacks_backup(it))
        }
        Subject::Standbys(id) => catalog
            .standbys
            .get(id)
            .is_some_and(|it| it.behind.is_some() || it.stage == StandbyStage::Installing),
    }
}

fn lasts_in_service(catalog: &Catalog, service: &Service, kind: AlertKind) -> bool {
    let rollout = &service.rollout;
    match kind {
        AlertKind::Rollback => is_rolling_back(service),
        // The next rollout has to succeed, not only to begin.
        AlertKind::RolloutFailed => {
            rollout.is_active() || matches!(rollout.phase(), Phase::Aborted | Phase::Unstable)
        }
        AlertKind::JobFailed if service.is_scheduled() => service.job.standing_failure().is_some(),
        AlertKind::JobFailed => {
            let primaries = service.tasks.values().filter(|it| it.is(Role::Primary));
            let mut ends = primaries.filter_map(|it| it.end.as_ref());
            rollout.is_active() || ends.any(|it| it.state == TaskState::Failed)
        }
        // A failover is over once the service could survive the next.
        AlertKind::Failover => {
            service.replication.is_some()
                && service.slots.len() > 1
                && !survives_a_loss(catalog, service)
        }
        AlertKind::ApprovalNeeded => service.awaited_approval().is_some(),
        _ => false,
    }
}

fn is_rolling_back(service: &Service) -> bool {
    service.rollout.state() == RolloutState::RollingBack
}

fn lacks_certificate(host: &HostCertificate) -> bool {
    host.issued.is_none() || host.failure.is_some() || host.is_ordering || *host.is_requested
}

fn lacks_backup(record: &BackupRecord) -> bool {
    let is_damaged = record.verifications.last().is_some_and(|it| it.error.is_some());
    record.failure.is_some() || record.is_overdue || is_damaged
}
