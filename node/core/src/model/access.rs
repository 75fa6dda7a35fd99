//! Credentials, and what each may do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{MountSource, Template};
use crate::{ids::check_name, text, time::Timestamp, words::words};

words! {
    /// Each role includes the permissions of those before it.
    AccessRole {
        Read = "read",
        Deploy = "deploy",
        Admin = "admin",
    }
}

words! {
    /// Extra permissions for a `deploy` credential. Each can be used to gain root on a host.
    Grant {
        Processes = "processes",
        HostMounts = "host-mounts",
        Privileges = "privileges",
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    pub name: String,
    pub role: AccessRole,
    /// Every project if empty. A name that ends in `*` is a pattern.
    pub projects: BTreeSet<String>,
    pub grants: BTreeSet<Grant>,
    /// A second hash of the secret, with which a node proves to the holder that it belongs to the
    /// mesh. It grants no access.
    pub proof_key: [u8; 32],
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

/// What all the projects of a pattern such as `pr-*` begin with. `None` for a plain name.
pub fn pattern_prefix(name: &str) -> Option<&str> {
    name.strip_suffix('*')
}

/// Whether `names`, which may be patterns, include `project`.
pub fn is_among(project: &str, names: &BTreeSet<String>) -> bool {
    let mut prefixes = names.iter().filter_map(|it| pattern_prefix(it));
    names.contains(project) || prefixes.any(|it| project.starts_with(it))
}

pub fn check_project_pattern(name: &str) -> Result<(), String> {
    match pattern_prefix(name).unwrap_or(name) {
        "" if !name.is_empty() => Err("`*` is every project; leave --project out for that".into()),
        fixed if fixed.contains('*') => {
            Err("a project pattern has one `*`, at its end, as in `pr-*`".into())
        }
        fixed => check_name("project", fixed),
    }
}

impl Credential {
    pub fn covers(&self, project: &str) -> bool {
        self.projects.is_empty() || is_among(project, &self.projects)
    }

    pub fn has_expired(&self, now: Timestamp) -> bool {
        self.expires_at.is_some_and(|at| at <= now)
    }

    /// The name under which events and revisions record it.
    pub fn actor(&self) -> String {
        format!("credential:{}", self.name)
    }

    /// Describes the first host access that `template` needs and this credential was not granted.
    pub fn lacks_for(&self, template: &Template) -> Option<String> {
        let (grant, what) =
            template.needed_grants().into_iter().find(|(it, _)| !self.is_granted(*it))?;
        Some(format!("{what}, which needs `--allow {grant}`"))
    }

    pub fn is_granted(&self, grant: Grant) -> bool {
        self.role == AccessRole::Admin || self.grants.contains(&grant)
    }
}

impl Template {
    fn needed_grants(&self) -> Vec<(Grant, String)> {
        // No driver or option is safe to allow: even NFS can mount whatever the host can.
        let mounts = text::list(self.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Bind { path, .. } => Some(path.clone()),
            MountSource::Volume(it) => {
                it.has_driver().then(|| format!("{} with a driver or its options", it.name))
            }
            MountSource::Copy(_) => None,
        }));
        let privileges = text::list(self.privileges());
        let needed = [
            self.container().is_none().then(|| (Grant::Processes, "runs as a process".into())),
            (!mounts.is_empty()).then(|| (Grant::HostMounts, format!("mounts {mounts}"))),
            (!privileges.is_empty()).then(|| (Grant::Privileges, format!("has {privileges}"))),
        ];
        needed.into_iter().flatten().collect()
    }
}
