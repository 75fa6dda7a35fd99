//! One task as its agent sees it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    catalog::Catalog,
    ids::{NodeId, RevisionNo, ServiceId, ServiceName, SlotNo, TaskId},
    model::{Intent, Login, Role, Service, Template},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assignment {
    pub task: TaskId,
    pub service: ServiceId,
    pub name: ServiceName,
    pub slot: SlotNo,
    pub revision: RevisionNo,
    pub template: Arc<Template>,
    /// The output of its providers' `bind` commands.
    pub bound: BTreeMap<String, String>,
    /// The service's, for Swarm's templates.
    pub labels: BTreeMap<String, String>,
    /// For its image's registry.
    pub login: Option<Login>,
    pub intent: Intent,
    pub standing: Disposition,
    pub monitor: Duration,
    pub start_timeout: Duration,
    pub drain_timeout: Duration,
}

/// Whether the catalog still has a use for a task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Disposition {
    /// Its slot counts on it.
    Wanted,
    /// A duplicate: it may run on, and is never started again.
    Tolerated,
    /// The catalog has its ending.
    Finished,
    /// The catalog has dropped it.
    Dismissed,
}

impl Assignment {
    /// The tasks of `service` on `node`.
    pub(super) fn all(catalog: &Catalog, service: &Service, node: NodeId) -> Vec<Self> {
        let assignment = |task: &crate::model::Task| {
            let template = service.template(task.revision).clone();
            let bindings = catalog
                .providers_of(service.id)
                .filter(|(it, _)| template.bound_to.contains(&it.name));
            Self {
                task: task.id,
                service: service.id,
                name: service.name.clone(),
                slot: task.slot,
                revision: task.revision,
                bound: bindings.flat_map(|(_, binding)| binding.environment.clone()).collect(),
                labels: service.settings.labels.clone(),
                login: template
                    .container()
                    .and_then(|it| service.logins.get(it.image.registry()))
                    .cloned(),
                template,
                intent: task.intent,
                standing: match task.role {
                    _ if task.end.is_some() => Disposition::Finished,
                    Role::Primary | Role::Candidate => Disposition::Wanted,
                    Role::Superseded | Role::Extra => Disposition::Tolerated,
                },
                monitor: service.monitor(),
                start_timeout: service.settings.start_timeout,
                drain_timeout: service.settings.drain_timeout,
            }
        };
        service.tasks.values().filter(|task| task.node == Some(node)).map(assignment).collect()
    }
}
