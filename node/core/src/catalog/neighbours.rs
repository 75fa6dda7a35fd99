//! What one project's file could do to the services beside it, on their nodes and on their networks.
//!
//! Each check is of what a project would gain. What it has already came from an admin or from an
//! earlier release, and it keeps that.

use std::collections::BTreeSet;

use super::{
    Catalog, Rejection,
    ownership::{ResourceKind, resources_of},
};
use crate::{
    codec::Feature,
    ids::{NodeId, ServiceName},
    model::{
        Credential, Grant, MountSource, NamedVolume, Revision, Service, ServiceSpec, Template,
    },
};

/// Stands for a task's slot in its host name.
const SLOT: &str = "#";

impl Service {
    /// Those in use, and the one that a failed rollout would bring back.
    pub(super) fn held_templates(&self) -> impl Iterator<Item = &Template> {
        let fallback = self.newest_stable(None).map(|it| self.template(it));
        self.templates_in_use().chain(fallback).map(|it| &**it)
    }
}

impl Catalog {
    /// The credential that made a revision, if it still exists.
    pub(super) fn author_of(&self, revision: &Revision) -> Option<&Credential> {
        let actor = revision.actor.as_deref()?;
        self.credentials.values().map(|it| &**it).find(|it| it.actor() == actor)
    }

    /// Whether the tasks of `service` on `node`, which are to be kept apart from `other`, keep that off
    /// the node in turn. A project's credential has no say in where other projects run.
    pub(super) fn repels(&self, service: &ServiceName, other: &ServiceName, node: NodeId) -> bool {
        if service.project == other.project || !self.has(Feature::ProjectIsolation) {
            return true;
        }
        let Some(service) = self.service_named(service) else { return false };
        let here = service.tasks.values().filter(|it| it.node == Some(node) && it.end.is_none());
        here.filter_map(|it| service.revisions.get(&it.revision)).any(|revision| {
            revision.template.placement.apart_from.contains(other)
                && self.author_of(revision).is_none_or(|it| it.covers(&other.project))
        })
    }

    /// Refuses what `template` would newly let the service `name` do to other projects or to a host.
    pub(super) fn check_neighbours(
        &self,
        credential: &Credential,
        name: &ServiceName,
        template: &Template,
    ) -> Result<(), Rejection> {
        let held =
            Vec::from_iter(self.service_named(name).into_iter().flat_map(|it| it.held_templates()));
        let deed = foreign_placement(credential, template, &held)
            .or_else(|| self.foreign_name_server(credential, template, &held))
            .or_else(|| gained_priority(credential, template, &held))
            .or_else(|| self.misleading_name(credential, name, template));
        deed.map_or(Ok(()), |deed| {
            Err(credential.refusal(format_args!(
                "let {name} {deed}; drop that, or have an admin deploy this once"
            )))
        })
    }

    /// A node's gateway asks these servers, and it reaches every container.
    fn foreign_name_server(
        &self,
        credential: &Credential,
        template: &Template,
        held: &[&Template],
    ) -> Option<String> {
        let subnet = self.addresses.subnet.filter(|_| !credential.projects.is_empty())?;
        let server = template.networking.nameservers.iter().find(|address| {
            ipnet::IpNet::V4(subnet.0).contains(&address.to_canonical())
                && held.iter().all(|it| !it.networking.nameservers.contains(address))
        })?;
        Some(format!("use {server} for `dns`, as that address may be another project's container"))
    }

    /// On a network that it shares with other projects, whose containers would be led to it.
    fn misleading_name(
        &self,
        credential: &Credential,
        service: &ServiceName,
        template: &Template,
    ) -> Option<String> {
        if credential.projects.is_empty() {
            return None;
        }
        template.networking.networks.keys().find_map(|network| {
            let (own, others): (Vec<_>, Vec<_>) =
                self.names_on(network).partition(|(project, _)| credential.covers(project));
            let projects = BTreeSet::from_iter(others.iter().map(|(project, _)| *project));
            let is_qualified = |name: &str| {
                let all = projects.iter().copied().chain([service.project.as_str()]);
                let prefixes = all.filter(|it| is_prefixed(&it.to_ascii_lowercase(), name));
                prefixes.max_by_key(|it| it.len()).is_some_and(|it| it != service.project)
            };
            // Each project finds its own service by a name, so only a third one can be misled.
            let is_ambiguous = |name: &str| {
                let holders = others.iter().filter(|(_, it)| may_be_same(it, name));
                let holders = BTreeSet::from_iter(holders.map(|(project, _)| *project));
                !holders.is_empty() && holders != projects
            };
            let mut gained = names_of(service, template, network)
                .into_iter()
                .filter(|name| !projects.is_empty() && own.iter().all(|(_, it)| it != name));
            let name =
                gained.find(|it| it.contains('.') || is_qualified(it) || is_ambiguous(it))?;
            Some(format!(
                "answer to `{}` on the shared network `{network}`, where other projects may mean \
                 something else by that name",
                name.replace(SLOT, NamedVolume::SLOT)
            ))
        })
    }

    /// Each with its project.
    fn names_on<'a>(&'a self, network: &'a str) -> impl Iterator<Item = (&'a str, String)> {
        self.services.values().flat_map(move |service| {
            let names =
                service.held_templates().flat_map(move |it| names_of(&service.name, it, network));
            names.map(|name| (service.name.project.as_str(), name))
        })
    }

    /// `shop` may name things `shop_eu_…` while there is no project `shop_eu`. When that comes, it must
    /// not end up sharing them unawares, whoever deploys it.
    pub(super) fn check_names_are_free(&self, spec: &ServiceSpec) -> Result<(), Rejection> {
        let project = spec.name.project.as_str();
        if !project.contains('_') {
            return Ok(());
        }
        let has = |template: &Template, wanted| resources_of(template).any(|it| it == wanted);
        let is_external = |name: &str| {
            spec.template.mounts.iter().any(|mount| {
                matches!(&mount.source, MountSource::Volume(it) if it.external && it.name == name)
            })
        };
        for resource @ (kind, name) in resources_of(&spec.template) {
            let mut own = self.services_of(project).flat_map(|it| it.held_templates());
            if !is_prefixed(project, name) || is_external(name) || own.any(|it| has(it, resource)) {
                continue;
            }
            let recorded = self.volumes.0.get(name).filter(|_| kind == ResourceKind::Volume);
            let recorded = Vec::from_iter(recorded.iter().flat_map(|it| it.projects.iter()));
            if recorded.iter().any(|it| *it == project) {
                continue;
            }
            // An admin may have meant that project to join this one's network, or to use its secret.
            let is_unasked = |revision: &Revision| {
                kind == ResourceKind::Volume
                    || self.author_of(revision).is_some_and(|it| !it.covers(project))
            };
            let users = self.services.values().filter(|service| {
                let mut revisions = service.revisions_in_use().map(|it| &service.revisions[&it]);
                revisions.any(|it| has(&it.template, resource) && is_unasked(it))
            });
            let mut holders = users.map(|it| &it.name.project).chain(recorded);
            if let Some(holder) = holders.find(|it| is_prefixed(it, project)) {
                return Err(Rejection::Refused(format!(
                    "{} cannot have the {kind} `{name}`, because project {holder} took that name \
                     first; give the {kind} another `name`, or the project another name",
                    spec.name
                )));
            }
        }
        Ok(())
    }
}

fn foreign_placement(
    credential: &Credential,
    template: &Template,
    held: &[&Template],
) -> Option<String> {
    let gained = |key: &str, of: fn(&Template) -> &Vec<ServiceName>| {
        let other = of(template).iter().find(|other| {
            !credential.covers(&other.project) && held.iter().all(|it| !of(it).contains(other))
        })?;
        Some(format!("name {other}, which is another project's, in `{key}`"))
    };
    gained("apart_from", |it| &it.placement.apart_from)
        .or_else(|| gained("with", |it| &it.placement.with))
}

fn gained_priority(
    credential: &Credential,
    template: &Template,
    held: &[&Template],
) -> Option<String> {
    let mut wanted = template.priorities().into_iter();
    let key = wanted.find(|key| held.iter().all(|it| !it.priorities().contains(key)))?;
    (!credential.is_granted(Grant::Privileges)).then(|| {
        format!(
            "have {key}, which puts it ahead of all else on its host and needs `--allow privileges`"
        )
    })
}

/// In lower case. None unless `template` is on `network`.
fn names_of(service: &ServiceName, template: &Template, network: &str) -> Vec<String> {
    let Some(attachment) = template.networking.networks.get(network) else { return Vec::new() };
    let own = [service.name.clone(), format!("{}_{}", service.project, service.name)];
    let hostname = template.container().and_then(|it| it.hostname.as_ref());
    let hostname = hostname.map(|it| it.replace(NamedVolume::SLOT, SLOT));
    let names = own.into_iter().chain(attachment.aliases.iter().cloned()).chain(hostname);
    names.map(|it| it.to_ascii_lowercase()).collect()
}

fn may_be_same(a: &str, b: &str) -> bool {
    let without_numbers = |name: &str| name.replace(SLOT, "").replace(char::is_numeric, "");
    a == b || (a.contains(SLOT) || b.contains(SLOT)) && without_numbers(a) == without_numbers(b)
}

fn is_prefixed(project: &str, name: &str) -> bool {
    name.strip_prefix(project).is_some_and(|it| it.starts_with('_'))
}
