//! Which project a secret, a config, a volume or a network belongs to.
//!
//! Their names are mesh-wide. One belongs to a project if an admin has deployed that project with
//! it, or if it is named `PROJECT_…`, as Compose names them, and no other project uses it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    catalog::FactKey,
    catalog::{Catalog, state},
    model::{ContentKind, Credential, MountSource, Service, Template, is_among, pattern_prefix},
    words::words,
};

words! {
    ResourceKind {
        Secret = "secret",
        Config = "config",
        Volume = "volume",
        Network = "network",
    }
}

pub(crate) type Resource<'a> = (ResourceKind, &'a str);

impl From<ContentKind> for ResourceKind {
    fn from(kind: ContentKind) -> Self {
        match kind {
            ContentKind::Secret => Self::Secret,
            ContentKind::Config => Self::Config,
        }
    }
}

pub(crate) fn resources_of(template: &Template) -> impl Iterator<Item = Resource<'_>> {
    let contents = template.stored_contents().map(|(kind, name)| (kind.into(), name));
    let volumes = template.mounts.iter().filter_map(|it| match &it.source {
        MountSource::Volume(volume) => Some((ResourceKind::Volume, &*volume.name)),
        _ => None,
    });
    let networks = template.networking.networks.keys().map(|it| (ResourceKind::Network, &**it));
    contents.chain(volumes).chain(networks)
}

pub(crate) struct Ownership<'a> {
    /// The projects that use each resource now, or whose data a volume holds.
    users: BTreeMap<Resource<'a>, BTreeSet<&'a str>>,
    projects: BTreeSet<&'a str>,
}

impl<'a> Ownership<'a> {
    pub fn new(catalog: &'a Catalog) -> Self {
        let mut users = BTreeMap::<_, BTreeSet<&str>>::new();
        for service in catalog.services.values() {
            for resource in service.templates_in_use().flat_map(|it| resources_of(it)) {
                users.entry(resource).or_default().insert(&service.name.project);
            }
        }
        for (name, volume) in catalog.volumes.0.iter().filter(|(_, it)| !it.projects.is_empty()) {
            let projects = volume.projects.iter().map(String::as_str);
            users.entry((ResourceKind::Volume, &**name)).or_default().extend(projects);
        }
        Self { users, projects: known_projects(catalog).collect() }
    }

    /// `project` is the one that asks, which may be new.
    pub fn allows(&self, credential: &Credential, project: Option<&str>, wanted: Resource) -> bool {
        let (kind, name) = wanted;
        let is_own = |project: &&str| credential.covers(project);
        let users = self.users.iter().filter(|((it, _), _)| *it == kind);
        if users.clone().any(|((_, it), users)| *it == name && users.iter().any(is_own)) {
            return true;
        }
        // A credential for all projects is only kept from what is outside the mesh: a host's own
        // volumes.
        if credential.projects.is_empty() && kind != ResourceKind::Volume {
            return true;
        }
        let mut namesakes = users.filter(|((_, it), _)| state::may_be_equal(it, name));
        let is_used_elsewhere = namesakes.any(|(_, users)| !users.iter().any(is_own));
        let (fixed, is_template) = state::fixed_part(name);
        let prefix = |project: &str| format!("{project}_");
        let known = self.projects.iter().copied().chain(project);
        let known = known.chain(implied_project(credential, fixed));
        // `shop_eu_data` belongs to `shop_eu` if there is such a project, and `shop_{{…}}` might
        // too.
        let owner =
            known.clone().filter(|it| fixed.starts_with(&prefix(it))).max_by_key(|it| it.len());
        let mut rivals = known.filter(|it| is_template && prefix(it).starts_with(fixed));
        !is_used_elsewhere && owner.as_ref().is_some_and(is_own) && rivals.all(|it| is_own(&it))
    }

    pub fn users_of(&self, resource: Resource) -> BTreeSet<&'a str> {
        let of_kind = self.users.iter().filter(|((kind, _), _)| *kind == resource.0);
        let namesakes = of_kind.filter(|((_, it), _)| state::may_be_equal(it, resource.1));
        namesakes.flat_map(|(_, users)| users).copied().collect()
    }

    /// The project that `resource` is named after, unless another uses it. `new` is a project that
    /// may not exist yet.
    pub fn sole_owner<'b>(&self, resource: Resource, new: Option<&'b str>) -> Option<&'b str>
    where
        'a: 'b,
    {
        let is_prefix =
            |it: &&str| resource.1.strip_prefix(*it).is_some_and(|rest| rest.starts_with('_'));
        let known = self.projects.iter().copied().chain(new);
        let owner = known.filter(is_prefix).max_by_key(|it| it.len())?;
        self.users_of(resource).iter().all(|it| *it == owner).then_some(owner)
    }

    pub fn is_only_of(&self, project: &str, resource: Resource) -> bool {
        resource.1.starts_with(project) && self.sole_owner(resource, Some(project)) == Some(project)
    }

    /// Whether `credential` may replace or delete `resource`. That takes more than using it does:
    /// what an admin has lent a project is not the project's to change.
    pub fn lets_change(&self, credential: &Credential, resource: Resource) -> bool {
        let owner = self.sole_owner(resource, implied_project(credential, resource.1));
        owner.is_some_and(|it| credential.covers(it))
    }
}

/// For `pr-*` and `pr-7_db`, `pr-7`: a project's secrets are set before its first deploy.
fn implied_project<'a>(credential: &Credential, name: &'a str) -> Option<&'a str> {
    let mut prefixes = credential.projects.iter().filter_map(|it| pattern_prefix(it));
    prefixes.find_map(|it| Some(&name[..it.len() + name.strip_prefix(it)?.find('_')?]))
}

/// The projects that have a service, an expiry or a credential.
pub(super) fn known_projects(catalog: &Catalog) -> impl Iterator<Item = &str> {
    let deployed = catalog.services.values().map(|it| &it.name.project);
    let named = catalog.credentials.values().flat_map(|it| &it.projects);
    let named = named.filter(|it| pattern_prefix(it).is_none());
    deployed.chain(catalog.expiries.keys()).chain(named).map(String::as_str)
}

/// The templates in use, and the one that a rollback would bring back.
pub(crate) fn held_templates(service: &Service) -> impl Iterator<Item = &Template> {
    let fallback = service.newest_stable(None).map(|it| service.template(it));
    service.templates_in_use().chain(fallback).map(|it| &**it)
}

/// The catalog as the holder of `credential` sees it: without other projects' services, events,
/// secrets and volumes. Reads answer from this, so no handler has to remember to filter. Never plan
/// on it or apply a command to it.
pub fn restricted_to(catalog: &Arc<Catalog>, credential: &Arc<Credential>) -> Arc<Catalog> {
    if credential.projects.is_empty() {
        return catalog.clone();
    }
    let mut part = catalog.with_services_of(credential);
    let ownership = Ownership::new(catalog);
    let owns = |kind: ResourceKind, name: &str| ownership.allows(credential, None, (kind, name));
    for key in catalog.contents.keys().filter(|(kind, name)| !owns((*kind).into(), name)) {
        part.contents.remove(key);
    }
    for name in catalog.volumes.0.keys().filter(|name| !owns(ResourceKind::Volume, name)) {
        part.volumes.0.remove(name);
    }
    part.moves.retain(|it| it.volumes.iter().all(|name| owns(ResourceKind::Volume, name)));
    for set in catalog.standbys.values() {
        if !set.volumes.iter().all(|name| owns(ResourceKind::Volume, name)) {
            part.standbys.remove(&set.id);
        }
    }
    hide_other_projects_policies(&mut part, credential);
    for (host, _) in
        catalog.domains.by_host.iter().filter(|(_, it)| !credential.covers(&it.project))
    {
        part.domains.by_host.remove(host);
    }
    part.events.retain(|it| credential.sees(it));
    for id in catalog.nodes.values().filter(|it| !it.strays.is_empty()).map(|it| it.id) {
        Arc::make_mut(&mut part.nodes[&id]).strays.clear();
    }
    Arc::new(part)
}

fn hide_other_projects_policies(part: &mut Catalog, credential: &Credential) {
    let is_seen = |key: &FactKey| key.project.as_ref().is_none_or(|it| credential.covers(it));
    if !part.facts.by_key.keys().all(is_seen) {
        Arc::make_mut(&mut part.facts.by_key).retain(|key, _| is_seen(key));
    }
    if part.policies.more_defaults.values().flatten().any(|it| !it.projects.is_empty()) {
        for defaults in Arc::make_mut(&mut part.policies).more_defaults.values_mut() {
            defaults.retain(|it| {
                it.projects.is_empty()
                    || it.projects.iter().any(|it| credential.covers(it))
                    || credential.projects.iter().any(|own| is_among(own, &it.projects))
            });
            defaults.iter_mut().for_each(|it| {
                it.projects.retain(|it| credential.covers(it) || pattern_prefix(it).is_some())
            });
        }
    }
}
