//! What a credential covers, and the refusals for what it does not.

use super::{Catalog, Rejection, Result, refuse};
use crate::{
    model::{AccessRole, Credential, Event, EventKind, Revision},
    text,
};

impl Credential {
    /// `action` completes "may not …".
    pub fn refusal(&self, action: impl std::fmt::Display) -> Rejection {
        let name = &self.name;
        Rejection::Refused(format!("permission denied: credential `{name}` may not {action}"))
    }

    pub fn check_role(&self, needed: AccessRole) -> Result<()> {
        if self.role < needed {
            refuse!(
                "permission denied: this needs the `{needed}` role, and credential `{}` has `{}`",
                self.name,
                self.role
            );
        }
        Ok(())
    }

    pub fn check_project(&self, project: &str) -> Result<()> {
        let refusal = || self.out_of_reach(&format!("project {project}"));
        self.covers(project).then_some(()).ok_or_else(refusal)
    }

    pub(crate) fn out_of_reach(&self, what: &str) -> Rejection {
        self.refusal(format_args!("access {what}; it is limited to {}", text::list(&self.projects)))
    }

    pub fn sees(&self, event: &Event) -> bool {
        match event.project() {
            Some(project) => self.covers(project),
            None => self.projects.is_empty() || event.kind == EventKind::Node,
        }
    }
}

/// The credential that made a revision, if it still exists.
pub(crate) fn author_of<'a>(catalog: &'a Catalog, revision: &Revision) -> Option<&'a Credential> {
    let actor = revision.actor.as_deref()?;
    catalog.credentials.values().map(|it| &**it).find(|it| it.actor() == actor)
}
