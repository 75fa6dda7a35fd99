//! What a credential covers, and the refusals for what it does not.

use super::{Catalog, Rejection, Result};
use crate::{
    model::{AccessRole, Credential, Event, EventKind, Revision},
    text,
};

impl Credential {
    /// `action` completes "may not …".
    pub fn refusal(&self, action: impl std::fmt::Display) -> Rejection {
        Rejection::Refused(format!("the credential {} may not {action}", self.name))
    }

    pub fn check_role(&self, needed: AccessRole) -> Result<()> {
        if self.role < needed {
            return Err(self.refusal(format_args!(
                "do this: it needs the role {needed}, and has {}",
                self.role
            )));
        }
        Ok(())
    }

    pub fn check_project(&self, project: &str) -> Result<()> {
        if self.covers(project) {
            Ok(())
        } else {
            Err(self.out_of_reach(&format!("project {project}")))
        }
    }

    pub(crate) fn out_of_reach(&self, what: &str) -> Rejection {
        self.refusal(format_args!("reach {what}; it is limited to {}", text::list(&self.projects)))
    }

    pub fn sees(&self, event: &Event) -> bool {
        match event.project() {
            Some(project) => self.covers(project),
            None => self.projects.is_empty() || event.kind == EventKind::Node,
        }
    }
}

/// The credential that made a revision, if it still exists.
pub(crate) fn author_of(catalog: &Catalog, revision: &Revision) -> Option<&Credential> {
    let actor = revision.actor.as_deref()?;
    catalog.credentials.values().map(|it| &**it).find(|it| it.actor() == actor)
}
