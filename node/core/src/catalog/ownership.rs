//! Which project a secret, a config, a volume or a network belongs to.
//!
//! Their names are mesh-wide. One is a project's if an admin has had that project use it, or if it is
//! named `PROJECT_…`, as Compose names them, and no other project uses it.

use std::collections::{BTreeMap, BTreeSet};

use super::{Catalog, Write};
use crate::model::{ContentKind, Credential, MountSource, SecretSource, Template};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum ResourceKind {
    Secret,
    Config,
    Volume,
    Network,
}

impl std::fmt::Display for ResourceKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub(super) type Resource<'a> = (ResourceKind, &'a str);

impl From<ContentKind> for ResourceKind {
    fn from(kind: ContentKind) -> Self {
        match kind {
            ContentKind::Secret => Self::Secret,
            ContentKind::Config => Self::Config,
        }
    }
}

pub(super) fn resources_of(template: &Template) -> impl Iterator<Item = Resource<'_>> {
    let contents = template.files.iter().filter_map(|it| it.stored.as_ref());
    let contents = contents.map(|(kind, name)| ((*kind).into(), &**name));
    let of_ingress =
        template.networking.ingress.iter().flat_map(|it| it.secrets()).filter_map(|it| match it {
            SecretSource::Stored(name) => Some((ResourceKind::Secret, &**name)),
            SecretSource::Inline(_) => None,
        });
    let volumes = template.mounts.iter().filter_map(|it| match &it.source {
        MountSource::Volume(volume) => Some((ResourceKind::Volume, &*volume.name)),
        _ => None,
    });
    let networks = template.networking.networks.keys().map(|it| (ResourceKind::Network, &**it));
    contents.chain(of_ingress).chain(volumes).chain(networks)
}

pub(super) struct Ownership<'a> {
    /// The projects that use each now, or whose data a volume has.
    users: BTreeMap<Resource<'a>, BTreeSet<&'a str>>,
    projects: BTreeSet<&'a str>,
    /// The engine keeps a volume's driver, whatever a later file says.
    with_driver: BTreeSet<&'a str>,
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
        let deployed = catalog.services.values().map(|it| &it.name.project);
        let projects = deployed.chain(catalog.credentials.values().flat_map(|it| &it.projects));
        let recorded =
            catalog.volumes.0.iter().filter(|(_, it)| *it.has_driver).map(|(name, _)| &**name);
        let revisions = catalog.services.values().flat_map(|it| it.revisions.values());
        let declared =
            revisions.flat_map(|it| &it.template.mounts).filter_map(|it| match &it.source {
                MountSource::Volume(volume) if volume.has_driver() => Some(&*volume.name),
                _ => None,
            });
        Self {
            users,
            projects: projects.map(String::as_str).collect(),
            with_driver: recorded.chain(declared).collect(),
        }
    }

    pub fn has_driver(&self, volume: &str) -> bool {
        self.with_driver.iter().any(|it| may_be_equal(it, volume))
    }

    /// `project` is the one that asks, which may be new.
    pub fn allows(
        &self,
        credential: &Credential,
        project: Option<&str>,
        (kind, name): Resource,
    ) -> bool {
        let is_own = |project: &&str| credential.covers(project);
        let users = self.users.iter().filter(|((it, _), _)| *it == kind);
        if users.clone().any(|((_, it), users)| *it == name && users.iter().any(is_own)) {
            return true;
        }
        // With every project, only what is outside the mesh is another's: a volume of the host's own.
        if credential.projects.is_empty() && kind != ResourceKind::Volume {
            return true;
        }
        let is_used_elsewhere = users
            .clone()
            .any(|((_, it), users)| may_be_equal(it, name) && !users.iter().any(is_own));
        let (fixed, is_template) = fixed_part(name);
        let prefix = |project: &str| format!("{project}_");
        let known = self.projects.iter().copied().chain(project);
        // `shop_eu_data` is of `shop_eu` if there is such a project, and so may `shop_{{…}}` be.
        let owner =
            known.clone().filter(|it| fixed.starts_with(&prefix(it))).max_by_key(|it| it.len());
        let mut rivals = known.filter(|it| is_template && prefix(it).starts_with(fixed));
        !is_used_elsewhere && owner.as_ref().is_some_and(is_own) && rivals.all(|it| is_own(&it))
    }
}

/// Up to a volume's first template, and whether it has one.
fn fixed_part(name: &str) -> (&str, bool) {
    name.split_once("{{").map_or((name, false), |(fixed, _)| (fixed, true))
}

fn may_be_equal(a: &str, b: &str) -> bool {
    let may_become = |name, other| matches!(fixed_part(name), (fixed, true) if fixed_part(other).0.starts_with(fixed));
    a == b || may_become(a, b) || may_become(b, a)
}

impl Write {
    /// For the volumes that were placed while the first format level could not record that.
    pub(super) fn record_volume_projects(&mut self) {
        let before = self.catalog.clone();
        let ownership = Ownership::new(&before);
        for (name, users) in before.volume_users() {
            if let Some(volume) = self.catalog.volumes.0.get_mut(&name) {
                volume.projects.extend(users.iter().map(|it| it.name.project.clone()));
                *volume.has_driver |= ownership.has_driver(&name);
            }
        }
    }
}
