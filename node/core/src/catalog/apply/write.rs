//! The transaction in which one command is applied.

use std::sync::Arc;

use super::frozen_text;
use crate::{
    catalog::{Catalog, Effect, Options, Rejection, Result, Subject, Submission},
    codec::{Feature, Since},
    ids::{RequestId, ServiceId, ServiceName},
    model::{CatalogEvent, Event, EventData, EventKind, Message, Service},
    time::Timestamp,
};

const EVENTS: usize = 2000;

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
    pub fn service(&self, id: ServiceId) -> Result<Service> {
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
    pub fn put(&mut self, mut service: Service) {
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

    /// Changes each service that `matches`.
    pub fn edit_all(&mut self, matches: impl Fn(&Service) -> bool, change: impl Fn(&mut Service)) {
        for service in self.catalog.services.clone().values().filter(|it| matches(it)) {
            self.edit(service.id, &change);
        }
    }

    pub fn delete(&mut self, service: &Service) {
        self.catalog.set_service(service.id, None);
        self.catalog.problems.0.0.remove(&Subject::Service(service.id));
        if self.catalog.services_of(&service.name.project).next().is_none() {
            self.catalog.releases.forget(&service.name.project);
        }
    }

    pub fn event(&mut self, service: Option<&ServiceName>, event: CatalogEvent) {
        self.record(event.kind(), service, self.message(event));
    }

    /// `event` as this catalog's level stores it.
    pub fn message(&self, event: CatalogEvent) -> Message {
        match self.catalog.has(Feature::TypedEvents) {
            true => Message::typed(EventData::Catalog(event)),
            false => Message::text(&frozen_text::of(&event, self.actor.as_deref())),
        }
    }

    pub fn record(&mut self, kind: EventKind, service: Option<&ServiceName>, message: Message) {
        let event = Event {
            number: self.catalog.events.last().map_or(1, |last| last.number + 1),
            at: self.now,
            kind,
            service: service.cloned(),
            message,
            actor: Since(self.actor.clone()),
        };
        self.catalog.events.push_bounded(Arc::new(event), EVENTS);
    }

    /// Stores `service`, and reports what the command did to it.
    pub fn submit(&mut self, service: Service, effect: Effect, changes: Vec<String>) -> Submission {
        let submission = service.submission(effect, changes);
        self.put(service);
        submission
    }
}
