//! The replicated record of intent, and the deterministic state machine that changes it.
//!
//! A [`Catalog`] is made of persistent collections, so a clone is cheap and never changes. That
//! gives readers consistent views, commands all-or-nothing effects, and dry runs for free.

mod access;
mod addresses;
mod admit;
mod atomic;
mod audit;
mod authorize;
mod certificates;
mod claims;
mod command;
mod contents;
mod data_advice;
mod deploy;
mod facts;
mod fit;
mod foreign_images;
mod format;
mod images;
mod ingress;
mod jobs;
mod judging;
mod lost_data;
mod moves;
mod neighbours;
mod node_index;
mod nodes;
mod one_offs;
mod overlap;
mod ownership;
mod plan;
mod policies;
mod ports;
mod releases;
mod removal;
mod restriction;
mod rollouts;
mod rotation;
mod rules;
mod settings;
mod sidecars;
mod size;
mod succession;
mod suspension;
mod volumes;
mod webhooks;

use std::{collections::BTreeMap, sync::Arc};

pub use addresses::*;
pub use audit::*;
pub use certificates::*;
pub use claims::*;
pub use command::*;
pub use contents::*;
pub use fit::*;
pub use format::refuse_older_nodes;
pub use images::IMAGE_COPIES;
use imbl::{OrdMap, OrdSet, ordmap::DiffItem};
pub use ingress::*;
pub use lost_data::DataCommand;
pub use moves::*;
pub(crate) use node_index::{Grouping, NodeIndex};
pub use nodes::can_be_forgotten;
pub use plan::*;
pub use policies::*;
pub use releases::Releases;
pub use rules::SHIPPED;
use serde::{Deserialize, Serialize};
pub use settings::*;
pub use size::*;
pub use succession::RemovalMode;
pub use volumes::*;
pub use webhooks::*;

use crate::{
    codec::{FIRST_FORMAT, FORMAT, Since},
    ids::{Digest, Index, MeshId, NodeId, RequestId, ServiceId, ServiceName},
    model::{Binding, ContentKind, Credential, Event, EventKind, History, Node, Profile, Service},
    text,
    time::Timestamp,
};

const EVENTS: usize = 2000;
const EVENT_BYTES: usize = 1024;
/// A write is retried for seconds at most, and people make few in that time.
const RECEIPTS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub mesh: MeshId,
    /// The meshes that this one was recovered from, latest last.
    pub ancestors: History<MeshId>,
    pub token: Arc<str>,
    /// The format level that the mesh was founded at, or has been raised to. Every member supports it.
    #[serde(serialize_with = "format::at_own_level")]
    pub format: u8,
    pub index: Index,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub nodes: OrdMap<NodeId, Arc<Node>>,
    /// Removed nodes, latest last. Their keys cannot join again.
    pub revoked: History<NodeId>,
    #[serde(deserialize_with = "crate::codec::collected")]
    pub services: OrdMap<ServiceId, Arc<Service>>,
    pub addresses: Addresses,
    pub volumes: Volumes,
    /// What `secret set` and `config set` were given.
    #[serde(deserialize_with = "crate::codec::collected")]
    pub contents: OrdMap<(ContentKind, String), Arc<Content>>,
    pub policies: Arc<Policies>,
    pub settings: MeshSettings,
    pub events: History<Arc<Event>>,
    /// So that a write repeated after a lost answer takes effect once.
    receipts: History<Arc<(RequestId, Receipt)>>,
    pub certificates: Since<2, Certificates>,
    releases: Since<2, Releases>,
    pub webhooks: Since<2, Webhooks>,
    /// Oldest first, with the last few that have ended.
    pub moves: Since<2, Vec<VolumeMove>>,
    /// By the digest of each one's public key.
    pub credentials: Since<2, Arc<BTreeMap<Digest, Arc<Credential>>>>,
    /// The names of the nodes that were removed with data that is still awaited.
    pub former_nodes: Since<3, BTreeMap<NodeId, String>>,
    /// Those of the last nodes that were removed in that way, which a new node may have taken since.
    former_names: Since<3, History<String>>,
    #[serde(skip)]
    derived: Derived,
}

/// Look-ups that follow from the rest, and so are not stored.
#[derive(Clone, Debug, Default, PartialEq)]
struct Derived {
    names: OrdMap<ServiceName, ServiceId>,
    /// Consumer and provider of each binding.
    bindings: OrdSet<(ServiceId, ServiceId)>,
    /// The services that use a network which is to be encrypted.
    encrypted: OrdSet<ServiceId>,
    ledger: Ledger,
    node_index: node_index::Cache,
    /// Of a [restricted](Catalog::restricted_to) catalog: the one it was made from, and for whom.
    restriction: Option<(Arc<Catalog>, Arc<Credential>)>,
}

impl Catalog {
    pub fn found(mesh: MeshId, token: &str, founder: Profile, now: Timestamp) -> Self {
        let catalog =
            Self { mesh, token: token.into(), format: FORMAT, index: 1, ..Self::default() };
        let mut write = Write::new(catalog, RequestId(mesh.0), now);
        write.event(EventKind::Mesh, None, format!("mesh {mesh} was founded"));
        write.add_node(founder);
        write.catalog
    }

    /// The same intent under a new mesh id, with every node but `survivor` lost.
    pub fn recovered(&self, mesh: MeshId, survivor: Profile, now: Timestamp) -> Self {
        let mut write = Write::new(self.clone(), RequestId(mesh.0), now);
        write.recover(mesh, survivor);
        write.catalog
    }

    /// Rebuilds the look-ups of a catalog that was just decoded.
    #[must_use]
    pub fn reindexed(mut self) -> Self {
        self.derived = Derived::default();
        for service in self.services.values() {
            self.derived.replace(service.id, None, Some(service));
        }
        self
    }

    /// Applies all of a command, or none of it. Every release must make the same of it, to the byte,
    /// so a rule here changes only behind a format level.
    pub fn apply(&mut self, proposal: &Proposal) -> Verdict {
        let Proposal { request, at, command, actor, options, credential: _ } = proposal;
        if let Some(earlier) = self.receipt_for(*request) {
            return Ok(earlier.clone());
        }
        self.check_first_rules(command)?;
        let mut write = Write {
            actor: actor.0.clone(),
            options: options.0.clone(),
            ..Write::new(self.clone(), *request, *at)
        };
        write.catalog.index += 1;
        let services = write.run(command)?;
        if self.format > FIRST_FORMAT {
            write.follow_rollouts(self);
        }
        // Most commands are plans, and most of those leave all data where it is.
        if !matches!(command, Command::Plan(it) if it.changes.homes.is_empty() && !it.changes.removed)
        {
            write.forget_former_nodes();
        }
        *self = write.catalog;
        let receipt = Receipt { index: self.index, services };
        // Plans and the leader's findings are conditional, so they need no memory.
        if !matches!(
            command,
            Command::Plan(_)
                | Command::Node(..)
                | Command::Record(_)
                | Command::Certificate(_)
                | Command::Webhook(_, WebhookCommand::Delivered(_) | WebhookCommand::Failed(..))
        ) {
            self.receipts.push_bounded(Arc::new((*request, receipt.clone())), RECEIPTS);
        }
        Ok(receipt)
    }

    /// Whether `request` is among the latest commands that have taken effect.
    pub fn has_applied(&self, request: RequestId) -> bool {
        self.receipt_for(request).is_some()
    }

    fn receipt_for(&self, request: RequestId) -> Option<&Receipt> {
        self.receipts.iter().find(|earlier| earlier.0 == request).map(|earlier| &earlier.1)
    }

    pub fn service_named(&self, name: &ServiceName) -> Option<&Arc<Service>> {
        self.services.get(self.derived.names.get(name)?)
    }

    /// In the order of their names.
    pub fn services_by_name(&self) -> impl Iterator<Item = &Arc<Service>> {
        self.derived.names.values().filter_map(|id| self.services.get(id))
    }

    /// In the order of their names.
    pub fn services_of<'a>(&'a self, project: &'a str) -> impl Iterator<Item = &'a Arc<Service>> {
        let from_first = self.derived.names.range(ServiceName::new(project, "")..);
        from_first
            .take_while(move |(name, _)| name.project == project)
            .filter_map(|(_, id)| self.services.get(id))
    }

    pub fn check_project(&self, project: &str) -> Result<(), Rejection> {
        self.holder().map_or(Ok(()), |it| it.check_project(project))?;
        self.services_of(project).next().map(drop).ok_or_else(|| {
            Rejection::NotFound(format!(
                "there is no project `{project}`; `meshnode ls` lists those there are"
            ))
        })
    }

    /// Each service that was made, changed or removed since `earlier`: as it was, and as it is. It
    /// skips what the two catalogs share, so it costs little however many services there are.
    pub fn services_changed_since<'a>(
        &'a self,
        earlier: &'a Self,
    ) -> impl Iterator<Item = (Option<&'a Service>, Option<&'a Service>)> {
        earlier.services.diff(&self.services).map(|change| match change {
            DiffItem::Add(_, new) => (None, Some(&**new)),
            DiffItem::Update { old: (_, old), new: (_, new) } => (Some(&**old), Some(&**new)),
            DiffItem::Remove(_, old) => (Some(&**old), None),
        })
    }

    /// Finds a service by `PROJECT/NAME`, by id, or by `NAME` where that is unique.
    pub fn find_service(&self, text: &str) -> Result<&Arc<Service>, Rejection> {
        let by_id = || self.services.get(&text.parse::<ServiceId>().ok()?);
        if let Some(service) = self.service_named(&ServiceName::within("", text)).or_else(by_id) {
            return Ok(service);
        }
        let named = self.derived.names.iter().filter(|(it, _)| it.name == text);
        let matches: Vec<_> = named.filter_map(|(_, id)| self.services.get(id)).collect();
        match matches[..] {
            [service] => Ok(service),
            [] => {
                self.refuse_hidden(text, |whole| {
                    !matches!(whole.find_service(text), Err(Rejection::NotFound(_)))
                })?;
                Err(Rejection::NotFound(format!(
                    "there is no service `{text}`; `meshnode ls` lists those there are"
                )))
            }
            _ => Err(Rejection::Invalid(format!(
                "`{text}` could be {}; say which",
                text::list(matches.iter().map(|service| &service.name))
            ))),
        }
    }

    /// Finds a node by id or name. A wiped host shares its name with its lost former self.
    pub fn find_node(&self, text: &str) -> Result<&Arc<Node>, Rejection> {
        let named = |node: &&Arc<Node>| node.name() == text || node.id.to_string() == text;
        let matches: Vec<_> = self.nodes.values().filter(named).collect();
        match matches[..] {
            [node] => Ok(node),
            [] => Err(Rejection::NotFound(format!(
                "there is no node `{text}`; `meshnode nodes` lists those there are"
            ))),
            _ => Err(Rejection::Invalid(format!(
                "several nodes are named `{text}`; give one of the ids {}",
                text::list(matches.iter().map(|node| node.id))
            ))),
        }
    }

    pub fn node_name(&self, id: NodeId) -> String {
        let former = || self.former_nodes.get(&id).map(String::as_str);
        let name = self.nodes.get(&id).map(|node| node.name()).or_else(former);
        name.map_or_else(|| id.to_string(), String::from)
    }

    /// The bindings that `consumer` has, each with its provider.
    pub fn providers_of(&self, consumer: ServiceId) -> impl Iterator<Item = (&Service, &Binding)> {
        let all = (consumer, ServiceId(0))..=(consumer, ServiceId(u64::MAX));
        self.derived.bindings.range(all).filter_map(move |(_, provider)| {
            let provider = self.services.get(provider)?;
            Some((&**provider, provider.bindings.get(&consumer)?))
        })
    }

    pub fn ledger(&self) -> &Ledger {
        &self.derived.ledger
    }
}

impl Derived {
    fn replace(&mut self, id: ServiceId, old: Option<&Service>, new: Option<&Service>) {
        match (old, new) {
            (None, Some(new)) => drop(self.names.insert(new.name.clone(), id)),
            (Some(old), None) => drop(self.names.remove(&old.name)),
            _ => {}
        }
        let bindings = |it: Option<&Service>| it.map(|it| it.bindings.clone()).unwrap_or_default();
        for change in bindings(old).diff(&bindings(new)) {
            match change {
                DiffItem::Add(consumer, _) => drop(self.bindings.insert((*consumer, id))),
                DiffItem::Remove(consumer, _) => drop(self.bindings.remove(&(*consumer, id))),
                DiffItem::Update { .. } => {}
            }
        }
        let is_encrypted =
            |it: &Service| it.templates_in_use().any(|it| it.networking.is_encrypted());
        match new.is_some_and(is_encrypted) {
            true => self.encrypted.insert(id),
            false => self.encrypted.remove(&id),
        };
        self.ledger.replace(id, old, new);
    }
}

/// One command being applied, to a copy that is dropped if it is rejected.
struct Write {
    catalog: Catalog,
    request: RequestId,
    now: Timestamp,
    actor: Option<String>,
    options: Options,
}

impl Write {
    fn new(catalog: Catalog, request: RequestId, now: Timestamp) -> Self {
        Self { catalog, request, now, actor: None, options: Options::default() }
    }

    fn service(&self, id: ServiceId) -> Result<Service, Rejection> {
        let service = self.catalog.services.get(&id).map(|service| Service::clone(service));
        service.ok_or_else(|| Rejection::NotFound("the service has been removed".into()))
    }

    /// A service that may still be changed.
    fn open_service(&self, id: ServiceId) -> Result<Service, Rejection> {
        let service = self.service(id)?;
        if service.removal.is_some() {
            return Err(Rejection::Removing(vec![service.name]));
        }
        Ok(service)
    }

    fn put(&mut self, mut service: Service) {
        service.version = self.catalog.index;
        let service = Arc::new(service);
        let old = self.catalog.services.insert(service.id, service.clone());
        self.catalog.derived.replace(service.id, old.as_deref(), Some(&service));
        self.catalog.addresses.replace(service.id, old.as_deref(), Some(&service));
    }

    /// Changes a service, if it exists.
    fn edit(&mut self, id: ServiceId, change: impl FnOnce(&mut Service)) {
        if let Ok(mut service) = self.service(id) {
            change(&mut service);
            self.put(service);
        }
    }

    fn delete(&mut self, id: ServiceId) {
        let old = self.catalog.services.remove(&id);
        self.catalog.derived.replace(id, old.as_deref(), None);
        self.catalog.addresses.replace(id, old.as_deref(), None);
        old.iter().for_each(|it| self.forget_releases_if_empty(&it.name.project));
    }

    /// "suspended by ann@h1".
    fn by_actor(&self, deed: &str) -> String {
        self.actor.as_ref().map_or(deed.into(), |actor| format!("{deed} by {actor}"))
    }

    fn event(&mut self, kind: EventKind, service: Option<&ServiceName>, message: impl AsRef<str>) {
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
}
