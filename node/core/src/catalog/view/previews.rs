//! What belongs to one project alone, and what a new project would share with others.

use std::{collections::BTreeSet, path::Path};

use super::ownership::{Ownership, ResourceKind, resources_of};
use crate::{
    catalog::{Catalog, Volume, state::ContentKey},
    model::{MountSource, ServiceSpec, Template},
    text,
};

/// Files mount these by habit, and nothing follows from sharing them.
const HARMLESS_PATHS: [&str; 2] = ["/etc/localtime", "/etc/timezone"];
const WARNINGS_SHOWN: usize = 32;

/// The volumes that are named after `project`, and that it has used, and no other project. Data
/// that was set aside is left out, because it is deleted with its volume.
pub fn own_volumes(catalog: &Catalog, project: &str) -> Vec<String> {
    let ownership = Ownership::new(catalog.whole());
    let is_left_behind = |of: &String| !catalog.volumes.0.contains_key(of);
    let volumes = catalog.volumes.0.iter();
    let names = volumes.filter(|(_, it)| it.set_aside_from.as_ref().is_none_or(is_left_behind));
    let used = names.filter(|(_, it)| it.projects.contains(project));
    let own = used.filter(|(name, _)| ownership.is_only_of(project, (ResourceKind::Volume, name)));
    own.map(|(name, _)| name.clone()).collect()
}

/// The volumes that `project` has mounted, whether or not others have too.
pub fn used_volumes(catalog: &Catalog, project: &str) -> Vec<String> {
    let volumes = catalog.volumes.0.iter().filter(|(_, it)| it.set_aside_from.is_none());
    volumes.filter(|(_, it)| it.projects.contains(project)).map(|(name, _)| name.clone()).collect()
}

/// The same of the secrets and configs of a project that expires.
pub fn own_contents(catalog: &Catalog, project: &str) -> Vec<ContentKey> {
    let ownership = Ownership::new(catalog);
    let used = catalog.expiries.get(project).into_iter().flat_map(|it| &it.contents);
    let keys = used.filter(|it| catalog.contents.contains_key(*it));
    keys.filter(|(kind, name)| ownership.is_only_of(project, ((*kind).into(), name)))
        .cloned()
        .collect()
}

/// The volumes that are deleted when some project expires.
pub fn expiring_volumes(catalog: &Catalog) -> BTreeSet<&str> {
    if catalog.expiries.is_empty() {
        return BTreeSet::new();
    }
    let ownership = Ownership::new(catalog.whole());
    let expires = |(name, volume): &(&String, &Volume)| {
        let owner = ownership.sole_owner((ResourceKind::Volume, name), None);
        owner.is_some_and(|it| catalog.expiries.contains_key(it) && volume.projects.contains(it))
    };
    catalog.volumes.0.iter().filter(expires).map(|(name, _)| name.as_str()).collect()
}

/// A copy of a project under another name, such as for staging, still names the original's external
/// secrets, volumes and host paths. `visible` is what the caller may see.
pub fn sharing_warnings(visible: &Catalog, specs: &[ServiceSpec]) -> Vec<String> {
    let whole = visible.whole();
    let new = specs.iter().filter(|it| whole.services_of(&it.name.project).next().is_none());
    let new = Vec::from_iter(new);
    if new.is_empty() {
        return Vec::new();
    }
    let (ownership, mut warnings) = (Ownership::new(whole), BTreeSet::new());
    for ServiceSpec { name, template, .. } in new {
        let mut warn = |what: String, mut users: BTreeSet<&str>, advice: &str| {
            users.remove(&*name.project);
            let is_visible = |it: &&str| visible.check_project(it).is_ok();
            let others = match text::list(users.iter().copied().filter(is_visible)) {
                _ if users.is_empty() => return,
                hidden if hidden.is_empty() => "another project".into(),
                known => format!("project {known}"),
            };
            warnings.insert(format!(
                "the new project {} shares {what} with {others}; to keep them apart, {advice}",
                name.project
            ));
        };
        for resource @ (kind, shared) in resources_of(template) {
            if matches!(kind, ResourceKind::Secret | ResourceKind::Volume) {
                let advice = "give it a `name` that starts with `${COMPOSE_PROJECT_NAME}_`";
                warn(format!("the {kind} `{shared}`"), ownership.users_of(resource), advice);
            }
        }
        for path in host_paths(template).filter(|it| !HARMLESS_PATHS.contains(it)) {
            let overlaps = |other: &str| {
                Path::new(path).starts_with(other) || Path::new(other).starts_with(path)
            };
            // A monitoring agent that reads all of `/` shares nothing in particular.
            let has_it = |it: &Template| host_paths(it).any(|it| it != "/" && overlaps(it));
            let users = whole.services.values().filter(|it| has_it(it.target()));
            let users = users.map(|it| &*it.name.project).collect();
            warn(format!("the host path {path}"), users, "use a named volume");
        }
    }
    warnings.into_iter().take(WARNINGS_SHOWN).collect()
}

fn host_paths(template: &Template) -> impl Iterator<Item = &str> {
    template.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Bind { path, .. } => Some(&**path),
        _ => None,
    })
}
