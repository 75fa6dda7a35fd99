//! The catalog's records and their indexes.
//!
//! A [`Catalog`] is made of persistent collections, so a clone is cheap and never changes. That
//! gives readers consistent views, commands all-or-nothing effects, and dry runs for free.
//!
//! The functions in these modules are the queries and rules that `apply` shares with other callers.
//! They decide what a command does, so they are frozen as `apply` is. A query that `apply` does not
//! need belongs in `view`.

mod addresses;
mod backups;
mod certificates;
mod claims;
mod contents;
mod copies;
mod credentials;
mod domains;
mod expiries;
mod facts;
mod failover;
mod fit;
mod move_plan;
mod moves;
mod node_index;
mod nodes;
mod overlap;
mod policies;
mod problems;
mod releases;
mod services;
mod sidecars;
mod standbys;
mod unfit;
mod verdict;
mod volumes;
mod webhooks;

use std::{collections::BTreeMap, sync::Arc};

use imbl::{OrdMap, OrdSet, ordmap::DiffItem};
use serde::{Deserialize, Serialize, Serializer};

pub use self::{
    addresses::*, backups::*, certificates::*, claims::*, contents::*, copies::*, domains::*,
    expiries::*, facts::*, failover::*, fit::*, move_plan::*, moves::*, nodes::*, policies::*,
    problems::*, releases::*, services::*, sidecars::*, standbys::*, unfit::*, verdict::*,
    volumes::*, webhooks::*,
};
pub(crate) use self::{credentials::*, overlap::*};
use crate::{
    codec::{self, Feature, Since},
    ids::{Digest, Index, MeshId, NodeId, RequestId, ServiceId, ServiceName},
    model::{
        Attribute, Binding, ContentKind, Credential, Event, History, IngressSettings, Node, Service,
    },
    text,
    time::Timestamp,
};
pub use node_index::{Grouping, NodeIndex};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    pub mesh: MeshId,
    /// The meshes that this one was recovered from, latest last.
    pub ancestors: History<MeshId>,
    pub token: Arc<str>,
    /// The format level that the mesh was founded at, or has been raised to. Every member supports
    /// it.
    #[serde(serialize_with = "at_own_level")]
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
    /// So that a write that is retried after a lost answer takes effect only once.
    pub(crate) receipts: History<Arc<(RequestId, Receipt)>>,
    pub certificates: Since<2, Certificates>,
    pub(crate) releases: Since<2, Releases>,
    pub webhooks: Since<2, Webhooks>,
    /// Volume moves and restores, oldest first, including the last few that have ended.
    pub moves: Since<2, Vec<VolumeMove>>,
    /// Keyed by the digest of the public key.
    pub credentials: Since<2, Arc<BTreeMap<Digest, Arc<Credential>>>>,
    /// The names of removed nodes whose data some task still waits for.
    pub former_nodes: Since<3, BTreeMap<NodeId, String>>,
    /// The last names that were in `former_nodes`. A new node may have taken one since.
    pub(crate) former_names: Since<3, History<String>>,
    pub backups: Since<3, Backups>,
    pub standbys: Since<3, Standbys>,
    pub facts: Since<3, Facts>,
    pub domains: Since<3, Domains>,
    pub expiries: Since<3, Expiries>,
    pub problems: Since<3, Problems>,
    #[serde(skip)]
    derived: Derived,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeshSettings {
    pub disable_cascading_deletion: bool,
    /// An IANA name; UTC if absent.
    pub time_zone: Option<String>,
    pub ingress: Since<2, IngressSettings>,
    pub encrypt_traffic: Since<2, bool>,
    /// An admin has turned encryption off since it became the default, so it stays off.
    pub encryption_declined: Since<3, bool>,
}

/// Indexes that are derived from the other fields, and so are not stored.
#[derive(Clone, Debug, Default, PartialEq)]
struct Derived {
    names: OrdMap<ServiceName, ServiceId>,
    /// Consumer and provider of each binding.
    bindings: OrdSet<(ServiceId, ServiceId)>,
    /// The services that use an encrypted network.
    encrypted: OrdSet<ServiceId>,
    ledger: Ledger,
    node_index: node_index::Cache,
    /// Set in a restricted catalog: the whole one, and the credential that it is restricted to.
    restriction: Option<(Arc<Catalog>, Arc<Credential>)>,
}

impl Catalog {
    /// Rebuilds the indexes of a catalog that was just decoded.
    #[must_use]
    pub fn reindexed(mut self) -> Self {
        self.derived = Derived::default();
        for service in self.services.values() {
            self.derived.replace(service.id, None, Some(service));
        }
        self
    }

    /// Stores or deletes a service, and updates the indexes and addresses.
    pub(crate) fn set_service(&mut self, id: ServiceId, new: Option<Service>) {
        let new = new.map(Arc::new);
        let old = match &new {
            Some(service) => self.services.insert(id, service.clone()),
            None => self.services.remove(&id),
        };
        self.derived.replace(id, old.as_deref(), new.as_deref());
        self.addresses.replace(id, old.as_deref(), new.as_deref());
    }

    /// Whether `request` is among the latest commands that have taken effect.
    pub fn has_applied(&self, request: RequestId) -> bool {
        self.receipt_for(request).is_some()
    }

    pub(crate) fn receipt_for(&self, request: RequestId) -> Option<&Receipt> {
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
        let own = from_first.take_while(move |(name, _)| name.project == project);
        own.filter_map(|(_, id)| self.services.get(id))
    }

    pub fn check_project(&self, project: &str) -> Result<()> {
        self.holder().map_or(Ok(()), |it| it.check_project(project))?;
        let first = self.services_of(project).next();
        first.map(drop).ok_or_else(|| Rejection::not_found("project", project, "ls"))
    }

    /// The old and new record of each service that was created, changed or removed since `earlier`.
    /// This skips what the two catalogs share, so it is cheap however many services there are.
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
    pub fn find_service(&self, text: &str) -> Result<&Arc<Service>> {
        let by_id = || self.services.get(&text.parse::<ServiceId>().ok()?);
        if let Some(service) = self.service_named(&ServiceName::within("", text)).or_else(by_id) {
            return Ok(service);
        }
        let named = self.derived.names.iter().filter(|(it, _)| it.name == text);
        let matches: Vec<_> = named.filter_map(|(_, id)| self.services.get(id)).collect();
        match matches[..] {
            [service] => Ok(service),
            [] => {
                let is_in =
                    |it: &Self| !matches!(it.find_service(text), Err(Rejection::NotFound(_)));
                self.refuse_hidden(text, is_in)?;
                Err(Rejection::not_found("service", text, "ls"))
            }
            _ => Err(Rejection::Invalid(format!(
                "`{text}` could be {}; give the full name",
                text::list(matches.iter().map(|service| &service.name))
            ))),
        }
    }

    /// Finds a node by id or name. A wiped host that rejoined shares its name with its lost old
    /// node.
    pub fn find_node(&self, text: &str) -> Result<&Arc<Node>> {
        let named = |node: &&Arc<Node>| node.name() == text || node.id.to_string() == text;
        let matches: Vec<_> = self.nodes.values().filter(named).collect();
        match matches[..] {
            [node] => Ok(node),
            [] => Err(Rejection::not_found("node", text, "nodes")),
            _ => Err(Rejection::Invalid(format!(
                "several nodes are named `{text}`; give one of the ids {}",
                text::list(matches.iter().map(|node| node.id))
            ))),
        }
    }

    /// Like [`Self::find_node`], but takes the running one of several with that name.
    pub fn find_running_node(&self, text: &str) -> Result<&Arc<Node>> {
        let mut running = self.nodes.values().filter(|it| it.name() == text && !it.is_lost());
        running.next().filter(|_| running.next().is_none()).map_or_else(|| self.find_node(text), Ok)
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

    pub fn node_index(&self) -> Arc<NodeIndex> {
        self.derived.node_index.index(self)
    }

    pub fn grouping(&self, attributes: &[Attribute]) -> Arc<Grouping> {
        self.derived.node_index.grouping(self, attributes)
    }

    pub fn has(&self, feature: Feature) -> bool {
        self.format >= feature.level()
    }

    pub fn all_nodes_support(&self, feature: Feature) -> bool {
        self.has(feature) || self.nodes.values().all(|it| it.profile.supports(feature))
    }

    /// Slow: this encodes the whole catalog.
    pub fn digest(&self) -> Digest {
        Digest::of(&codec::encode(self))
    }

    /// The credential whose public key has the digest `key`, unless it is revoked or has expired.
    pub fn credential(&self, key: &Digest, now: Timestamp) -> Result<&Arc<Credential>> {
        let why = match self.credentials.get(key) {
            Some(it) if !it.has_expired(now) => return Ok(it),
            Some(it) => format!("credential `{}` has expired", it.name),
            None => "the credential is wrong, or has been revoked".into(),
        };
        refuse!("{why}; an admin can create a new one with `meshnode access create`")
    }

    /// The services that have a task on `node` that has not ended.
    pub fn services_on(&self, node: NodeId) -> impl Iterator<Item = &Arc<Service>> {
        self.services.values().filter(move |service| {
            service.tasks.values().any(|task| task.node == Some(node) && task.end.is_none())
        })
    }

    pub fn volume(&self, name: &str) -> Result<&Volume> {
        self.volumes.0.get(name).ok_or_else(|| Rejection::not_found("volume", name, "volume ls"))
    }

    /// Whether `node` is lost or removed.
    pub fn is_out_of_reach(&self, node: NodeId) -> bool {
        self.nodes.get(&node).is_none_or(|it| it.is_lost())
    }

    pub fn encrypts_traffic(&self) -> bool {
        *self.settings.encrypt_traffic || !self.derived.encrypted.is_empty()
    }

    /// A copy with only the services that `credential` covers. See `view::ownership`.
    pub(crate) fn with_services_of(self: &Arc<Self>, credential: &Arc<Credential>) -> Self {
        let mut part = Self::clone(self);
        for service in self.services.values().filter(|it| !credential.covers(&it.name.project)) {
            part.services.remove(&service.id);
            part.derived.replace(service.id, Some(service), None);
        }
        part.derived.restriction = Some((self.clone(), credential.clone()));
        part
    }

    /// The catalog that this one was restricted from, or else itself.
    pub fn whole(&self) -> &Self {
        self.derived.restriction.as_ref().map_or(self, |(whole, _)| whole)
    }

    fn holder(&self) -> Option<&Credential> {
        self.derived.restriction.as_ref().map(|(_, credential)| &**credential)
    }

    /// For a `name` that a restricted catalog does not have: refuses it as out of scope if it names
    /// another project, or if it `is_in` the whole catalog.
    pub fn refuse_hidden(&self, name: &str, is_in: impl FnOnce(&Self) -> bool) -> Result<()> {
        let Some(credential) = self.holder() else { return Ok(()) };
        name.split_once('/').map_or(Ok(()), |(project, _)| credential.check_project(project))?;
        match is_in(self.whole()) {
            true => Err(credential.out_of_reach(&format!("`{name}`"))),
            false => Ok(()),
        }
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

/// A format level is written at that level, so that an older version stops there and says why.
pub(super) fn at_own_level<S: Serializer>(format: &u8, to: S) -> Result<S::Ok, S::Error> {
    codec::require(codec::FORMAT.min(*format))?;
    format.serialize(to)
}
