//! Recording when a problem begins and ends, with its events and its alert.

use std::{collections::BTreeMap, sync::Arc};

use super::{Write, webhooks};
use crate::{
    catalog::{
        HealthCommand, RecordedProblem, RecordedProblems, Rejection, Result, Subject, reject,
    },
    ids::ServiceName,
    model::{AlertKind, CatalogEvent},
    text,
    time::{Timestamp, millis},
};

const MESSAGE_BYTES: usize = 512;

pub fn change(write: &mut Write, command: &HealthCommand) -> Result<()> {
    match command {
        HealthCommand::OfService { service, epoch, problems } => {
            let service = write.service(*service)?;
            if *epoch != service.supervisor.epoch {
                return Err(Rejection::Deposed);
            }
            record(write, Subject::Service(service.id), Some(&service.name), problems);
        }
        HealthCommand::OfNode { node, problems } => {
            if !write.catalog.nodes.contains_key(node) {
                reject!(NotFound, "node {node} is not a member of the mesh");
            }
            record(write, Subject::Node(*node), None, problems);
        }
        HealthCommand::Resolve(alerts) => {
            for (subject, kind, id) in alerts {
                webhooks::resolve(write, &(subject.clone(), *kind), *id);
            }
        }
        HealthCommand::Outage { leader, length } => {
            let since = Timestamp(write.now.0.saturating_sub(millis(*length)));
            let event = || CatalogEvent::QuorumRegained(*length, since);
            write.event(None, event());
            webhooks::alert(write, (Subject::Node(*leader), AlertKind::QuorumLost), None, event());
        }
    }
    Ok(())
}

fn record(
    write: &mut Write,
    subject: Subject,
    service: Option<&ServiceName>,
    problems: &BTreeMap<AlertKind, String>,
) {
    use CatalogEvent::{NodeProblemBegan, NodeProblemEnded, ProblemBegan, ProblemEnded};
    let began = if service.is_some() { ProblemBegan } else { NodeProblemBegan };
    let ended = if service.is_some() { ProblemEnded } else { NodeProblemEnded };
    let mut recorded: RecordedProblems = write.catalog.problems.of(&subject).clone();
    for (_, old) in recorded.extract_if(.., |kind, _| !problems.contains_key(kind)) {
        write.event(service, ended(old.message.into(), old.since));
    }
    for (kind, message) in problems {
        recorded.entry(*kind).or_insert_with(|| {
            let message = text::clip(message, MESSAGE_BYTES);
            write.event(service, began((&message).into()));
            webhooks::alert(write, (subject.clone(), *kind), service, began((&message).into()));
            let lasted = millis(kind.delay().unwrap_or_default());
            RecordedProblem { since: Timestamp(write.now.0.saturating_sub(lasted)), message }
        });
    }
    match recorded.is_empty() {
        true => write.catalog.problems.0.0.remove(&subject),
        false => write.catalog.problems.0.0.insert(subject, Arc::new(recorded)),
    };
}

pub fn extend_subscriptions(write: &mut Write) {
    use AlertKind::*;
    let of_services = [ServiceDown, ServiceDegraded, RequestsFailing, OutOfMemory, Unschedulable];
    for kind in of_services.into_iter().chain([ScheduleBlocked, DiskFull, NodeDegraded, QuorumLost])
    {
        webhooks::extend_full_subscriptions(write, kind);
    }
}
