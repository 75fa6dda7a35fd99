//! What decides how a task leaves the routes.

use std::{collections::BTreeSet, time::Duration};

use super::Assignment;
use crate::{
    catalog::Catalog,
    ingress::{routes_to_lowest_port, traefik_ports},
    model::{DEFAULT_DRAIN_TIMEOUT, Endpoint, Intent, Task},
};

const PROGRESS_LIMIT: Duration = Duration::from_secs(300);

impl Assignment {
    /// How long the task's stop waits for HTTP requests that make progress. A short `drain_timeout`
    /// asks for a quick stop, and a task that has failed its health check is needed back soon.
    pub fn drain_limit(&self) -> Duration {
        match self.intent == Intent::Stop && self.drain_timeout >= DEFAULT_DRAIN_TIMEOUT {
            true => self.drain_timeout.max(PROGRESS_LIMIT),
            false => self.drain_timeout,
        }
    }

    /// Whether this task is stopping, while its service remains and has no other task to serve.
    pub fn is_last_to_serve(&self, catalog: &Catalog) -> bool {
        let Some(service) = catalog.services.get(&self.service) else { return false };
        let may_serve =
            |it: &Task| it.intent == Intent::Run && it.end.is_none() && it.node.is_some();
        service.removal.is_none()
            && service.tasks.get(&self.task).is_some_and(|it| it.intent == Intent::Stop)
            && !service.tasks.values().any(may_serve)
    }

    /// The ports at `endpoint` to which gateways send HTTP. Connections to those close only after
    /// the task is withdrawn.
    pub fn ports_served_by_request(&self, endpoint: &Endpoint) -> BTreeSet<u16> {
        let networking = &self.template.networking;
        let first = networking.targets().next().or(endpoint.main_port);
        let of_rules = networking.ingress.iter().filter_map(|it| it.port.or(first));
        let lowest = networking.targets().chain(endpoint.main_port).min();
        let of_labels = traefik_ports(&self.labels)
            .into_iter()
            .chain(lowest.filter(|_| routes_to_lowest_port(&self.labels)));
        let all = networking.http_ports.keys().copied().chain(of_rules).chain(of_labels);
        // In its own network namespace the task listens on the port itself, not on the host's.
        let own = |port| match self.template.is_networked() {
            true => Some(port),
            false => endpoint.socket(port).map(|it| it.port()),
        };
        all.filter_map(own).collect()
    }
}
