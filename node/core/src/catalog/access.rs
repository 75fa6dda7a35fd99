//! The mesh's credentials.

use std::sync::Arc;

use super::{Catalog, Rejection, Write};
use crate::{
    ids::{Digest, check_name},
    model::{AccessRole, Credential, EventKind},
    text,
    time::Timestamp,
};

const MAX_CREDENTIALS: usize = 1024;
const MAX_PROJECTS: usize = 256;

impl Catalog {
    /// The one whose public key has the digest `key`, if it is still good.
    pub fn credential(&self, key: &Digest, now: Timestamp) -> Result<&Arc<Credential>, Rejection> {
        let why = match self.credentials.get(key) {
            Some(it) if !it.has_expired(now) => return Ok(it),
            Some(it) => format!("the credential {} has expired", it.name),
            None => "the credential is wrong, or has been revoked".into(),
        };
        Err(Rejection::Refused(format!("{why}; an admin makes one with `meshnode access create`")))
    }
}

impl Credential {
    /// `deed` completes "may not …".
    pub fn refusal(&self, deed: impl std::fmt::Display) -> Rejection {
        Rejection::Refused(format!("the credential {} may not {deed}", self.name))
    }

    pub fn check_role(&self, needed: AccessRole) -> Result<(), Rejection> {
        if self.role < needed {
            return Err(self.refusal(format_args!(
                "do this, which takes the role {needed}; it has {}",
                self.role
            )));
        }
        Ok(())
    }

    pub fn check_project(&self, project: &str) -> Result<(), Rejection> {
        if self.covers(project) {
            Ok(())
        } else {
            Err(self.out_of_reach(&format!("project {project}")))
        }
    }

    pub(super) fn out_of_reach(&self, what: &str) -> Rejection {
        self.refusal(format_args!("reach {what}; it is for {}", text::list(&self.projects)))
    }

    fn check_form(&self) -> Result<(), String> {
        check_name("credential", &self.name)?;
        self.projects.iter().try_for_each(|it| check_name("project", it))?;
        let why = match self.role {
            _ if self.projects.len() > MAX_PROJECTS => format!("a credential takes up to {MAX_PROJECTS} projects"),
            AccessRole::Admin if !self.projects.is_empty() => {
                "an admin reaches the hosts, and so every project; leave --project out, or give --role deploy".into()
            }
            AccessRole::Read | AccessRole::Admin if !self.grants.is_empty() => "--allow is for --role deploy".into(),
            _ => return Ok(()),
        };
        Err(why)
    }
}

impl Write {
    pub(super) fn add_credential(
        &mut self,
        key: Digest,
        credential: &Credential,
    ) -> Result<(), Rejection> {
        credential.check_form().map_err(Rejection::Invalid)?;
        let (all, Credential { name, role, .. }) =
            (Arc::make_mut(&mut self.catalog.credentials), credential);
        if all.values().any(|it| it.name == *name) {
            return Err(Rejection::Refused(format!(
                "there is a credential `{name}` already; choose another name, or revoke it with `meshnode access rm {name}`"
            )));
        }
        if all.len() >= MAX_CREDENTIALS {
            return Err(Rejection::Refused(format!(
                "the mesh has {MAX_CREDENTIALS} credentials already; remove one"
            )));
        }
        all.insert(key, Arc::new(credential.clone()));
        self.record_volume_projects();
        self.event(
            EventKind::Mesh,
            None,
            format!("credential {name} was created, with the role {role}"),
        );
        Ok(())
    }

    pub(super) fn remove_credential(&mut self, name: &str) -> Result<(), Rejection> {
        let all = Arc::make_mut(&mut self.catalog.credentials);
        if all.extract_if(.., |_, it| it.name == name).count() == 0 {
            return Err(Rejection::NotFound(format!(
                "there is no credential `{name}`; `meshnode access ls` lists those there are"
            )));
        }
        self.event(EventKind::Mesh, None, format!("credential {name} was revoked"));
        Ok(())
    }
}
