//! What one project's file could do to other projects that share its nodes and networks.
//!
//! Only what a project would gain is checked. What it already has came from an admin or from an
//! earlier version of meshnode, and it keeps that.

use std::collections::BTreeSet;

use crate::{
    catalog::{
        Catalog, Command, Result, refuse, state,
        view::ownership::{ResourceKind, held_templates, resources_of},
    },
    ids::ServiceName,
    model::{Credential, Grant, MountSource, NamedVolume, Revision, ServiceSpec, Template},
};

/// Stands for a task's slot in its host name.
const SLOT: &str = "#";

pub fn check_command(catalog: &Catalog, command: &Command) -> Result<()> {
    let Command::Deploy { services, .. } = command else { return Ok(()) };
    services.iter().try_for_each(|spec| check_names_are_free(catalog, spec))
}

/// Refuses what `template` would newly let the service `name` do to other projects or to a host.
pub fn check_neighbours(
    catalog: &Catalog,
    credential: &Credential,
    name: &ServiceName,
    template: &Template,
) -> Result<()> {
    let held =
        Vec::from_iter(catalog.service_named(name).into_iter().flat_map(|it| held_templates(it)));
    let action = gained_placement(credential, template, &held)
        .or_else(|| foreign_name_server(catalog, credential, template, &held))
        .or_else(|| gained_priority(credential, template, &held))
        .or_else(|| misleading_name(catalog, credential, name, template));
    let Some(action) = action else { return Ok(()) };
    let advice = "drop that, or have an admin deploy this once";
    Err(credential.refusal(format_args!("let {name} {action}; {advice}")))
}

/// A node's gateway queries these servers, and the gateway can reach every container.
fn foreign_name_server(
    catalog: &Catalog,
    credential: &Credential,
    template: &Template,
    held: &[&Template],
) -> Option<String> {
    let subnet = catalog.addresses.subnet.filter(|_| !credential.projects.is_empty())?;
    let server = template.networking.nameservers.iter().find(|address| {
        ipnet::IpNet::V4(subnet.0).contains(&address.to_canonical())
            && held.iter().all(|it| !it.networking.nameservers.contains(address))
    })?;
    Some(format!("use {server} for `dns`, as that address may be another project's container"))
}

/// A name on a shared network that would send other projects' containers to this service.
fn misleading_name(
    catalog: &Catalog,
    credential: &Credential,
    service: &ServiceName,
    template: &Template,
) -> Option<String> {
    if credential.projects.is_empty() {
        return None;
    }
    template.networking.networks.keys().find_map(|network| {
        let (own, others): (Vec<_>, Vec<_>) =
            names_on(catalog, network).partition(|(project, _)| credential.covers(project));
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
        let name = gained.find(|it| it.contains('.') || is_qualified(it) || is_ambiguous(it))?;
        Some(format!(
            "answer to `{}` on the shared network `{network}`, where other projects may mean \
             something else by that name",
            name.replace(SLOT, NamedVolume::SLOT)
        ))
    })
}

/// The names on `network`, each with its project.
fn names_on<'a>(catalog: &'a Catalog, network: &'a str) -> impl Iterator<Item = (&'a str, String)> {
    catalog.services.values().flat_map(move |service| {
        let names =
            held_templates(service).flat_map(move |it| names_of(&service.name, it, network));
        names.map(|name| (service.name.project.as_str(), name))
    })
}

/// Project `shop` may name things `shop_eu_…` while there is no project `shop_eu`. If that is
/// deployed later, even by an admin, it must not share them by accident.
fn check_names_are_free(catalog: &Catalog, spec: &ServiceSpec) -> Result<()> {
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
        let mut own = catalog.services_of(project).flat_map(|it| held_templates(it));
        if !is_prefixed(project, name) || is_external(name) || own.any(|it| has(it, resource)) {
            continue;
        }
        let recorded = catalog.volumes.0.get(name).filter(|_| kind == ResourceKind::Volume);
        let recorded = Vec::from_iter(recorded.iter().flat_map(|it| it.projects.iter()));
        if recorded.iter().any(|it| *it == project) {
            continue;
        }
        // An admin may have meant that project to join this one's network, or to use its secret.
        let is_unasked = |revision: &Revision| {
            kind == ResourceKind::Volume
                || state::author_of(catalog, revision).is_some_and(|it| !it.covers(project))
        };
        let users = catalog.services.values().filter(|service| {
            let mut revisions = service.revisions_in_use().map(|it| &service.revisions[&it]);
            revisions.any(|it| has(&it.template, resource) && is_unasked(it))
        });
        let mut holders = users.map(|it| &it.name.project).chain(recorded);
        if let Some(holder) = holders.find(|it| is_prefixed(it, project)) {
            refuse!(
                "{} cannot have the {kind} `{name}`, because project {holder} took that name \
                 first; give the {kind} another `name`, or the project another name",
                spec.name
            );
        }
    }
    Ok(())
}

fn gained_placement(credential: &Credential, new: &Template, held: &[&Template]) -> Option<String> {
    let gained = |key: &str, of: fn(&Template) -> &Vec<ServiceName>| {
        let other = of(new).iter().find(|other| {
            !credential.covers(&other.project) && held.iter().all(|it| !of(it).contains(other))
        })?;
        Some(format!("name {other}, which is another project's, in `{key}`"))
    };
    gained("apart_from", |it| &it.placement.apart_from)
        .or_else(|| gained("with", |it| &it.placement.with))
}

fn gained_priority(credential: &Credential, new: &Template, held: &[&Template]) -> Option<String> {
    let mut wanted = new.priorities().into_iter();
    let key = wanted.find(|key| held.iter().all(|it| !it.priorities().contains(key)))?;
    (!credential.is_granted(Grant::Privileges)).then(|| {
        format!(
            "have {key}, which gives it priority over everything else on its host and needs \
             `--allow privileges`"
        )
    })
}

/// The service's DNS names on `network`, in lower case.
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
