//! Credentials, and what each may do.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{MountSource, Template};
use crate::{text, time::Timestamp, words::words};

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
    /// Every project if empty.
    pub projects: BTreeSet<String>,
    pub grants: BTreeSet<Grant>,
    /// A second hash of the secret, with which a node proves to the holder that it belongs to the
    /// mesh. It grants no access.
    pub proof_key: [u8; 32],
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
}

impl Credential {
    pub fn covers(&self, project: &str) -> bool {
        self.projects.is_empty() || self.projects.contains(project)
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
