//! The transaction in which one command is applied.

use std::sync::Arc;

use crate::{
    catalog::{Catalog, Effect, Options, Rejection, Result, Submission},
    codec::Since,
    ids::{RequestId, ServiceId, ServiceName},
    model::{Event, EventKind, Service},
    text,
    time::Timestamp,
};

const EVENTS: usize = 2000;
const EVENT_BYTES: usize = 1024;

/// One command being applied, to a copy that is dropped if it is rejected.
pub struct Write {
    pub catalog: Catalog,
    pub request: RequestId,
    pub now: Timestamp,
    pub actor: Option<String>,
    pub options: Options,
}

impl Write {
    pub fn new(catalog: Catalog, request: RequestId, now: Timestamp) -> Self {
        Self { catalog, request, now, actor: None, options: Options::default() }
    }

    /// A copy to change, and then to [`put`](Self::put).
    fn service(&self, id: ServiceId) -> Result<Service> {
        let service = self.catalog.services.get(&id).map(|service| Service::clone(service));
        service.ok_or_else(|| Rejection::NotFound("the service has been removed".into()))
    }

    /// A service that may still be changed.
    pub fn open_service(&self, id: ServiceId) -> Result<Service> {
        let service = self.service(id)?;
        if service.removal.is_some() {
            return Err(Rejection::Removing(vec![service.name]));
        }
        Ok(service)
    }

    /// Stores `service` with a new version, which invalidates the plans made for the old one.
    fn put(&mut self, mut service: Service) {
        service.version = self.catalog.index;
        self.catalog.set_service(service.id, Some(service));
    }

    /// Changes a service, if it exists.
    pub fn edit(&mut self, id: ServiceId, change: impl FnOnce(&mut Service)) {
        if let Ok(mut service) = self.service(id) {
            change(&mut service);
            self.put(service);
        }
    }

    /// Changes each service that `is_affected`.
    fn edit_all(&mut self, is_affected: impl Fn(&Service) -> bool, change: impl Fn(&mut Service)) {
        for service in self.catalog.services.clone().values().filter(|it| is_affected(it)) {
            self.edit(service.id, &change);
        }
    }

    fn delete(&mut self, id: ServiceId) {
        if let Some(old) = self.catalog.set_service(id, None)
            && self.catalog.services_of(&old.name.project).next().is_none()
        {
            self.catalog.releases.forget(&old.name.project);
        }
    }

    /// "suspended by ann@h1".
    pub fn by_actor(&self, action: &str) -> String {
        self.actor.as_ref().map_or(action.into(), |actor| format!("{action} by {actor}"))
    }

    pub fn event(
        &mut self,
        kind: EventKind,
        service: Option<&ServiceName>,
        message: impl AsRef<str>,
    ) {
        let event = Event {
            number: self.catalog.events.last().map_or(1, |last| last.number + 1),
            at: self.now,
            kind,
            service: service.cloned(),
            message: text::clip(message.as_ref(), EVENT_BYTES),
            actor: Since(self.actor.clone()),
        };
        self.catalog.events.push_bounded(Arc::new(event), EVENTS);
    }

    /// Stores `service`, and reports what the command did to it.
    fn submit(&mut self, service: Service, effect: Effect, changes: Vec<String>) -> Submission {
        let submission = service.submission(effect, changes);
        self.put(service);
        submission
    }
}
