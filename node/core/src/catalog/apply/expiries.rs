//! Giving a project its expiry, and removing it when that has come.

use std::sync::Arc;

use super::{Write, removal};
use crate::{
    catalog::{Expiry, ExpiryCommand, Lifetime, Rejection, Result, Volume, refuse, reject},
    ids::ServiceName,
    model::{CatalogEvent, ServiceSpec},
    text,
};

const MAX_EXPIRIES: usize = 4096;

/// Call before the services of a deploy of `project` are created.
pub fn renew(write: &mut Write, project: &str, specs: &[ServiceSpec]) -> Result<()> {
    let (catalog, wanted) = (&write.catalog, *write.options.lifetime);
    let (known, is_new) =
        (catalog.expiries.get(project), catalog.services_of(project).next().is_none());
    let lifetime = match (known, wanted) {
        (None, None | Some(Lifetime::Unlimited)) => return Ok(()),
        (Some(it), _) if it.has_expired => {
            return Err(Rejection::Removing(vec![ServiceName::new(project, "*")]));
        }
        (None, Some(Lifetime::For(lifetime))) => {
            refuse_if_permanent(write, project, is_new)?;
            Some(lifetime)
        }
        (Some(_), Some(Lifetime::For(lifetime))) => Some(lifetime),
        // A project that was removed by hand is created anew, and this time not to expire.
        (Some(it), None) => (!is_new).then_some(it.lifetime),
        (Some(_), Some(Lifetime::Unlimited)) => None,
    };
    let (now, contents) = (write.now, &write.catalog.contents);
    let expiries = Arc::make_mut(&mut write.catalog.expiries);
    let mut used = expiries.remove(project).map(|it| it.contents).unwrap_or_default();
    let own = specs.iter().filter(|it| it.name.project == project);
    used.extend(
        own.flat_map(|it| it.template.stored_contents()).map(|(kind, it)| (kind, it.into())),
    );
    used.retain(|it| contents.contains_key(it));
    let expiry = |lifetime| Expiry {
        lifetime,
        at: now + lifetime,
        contents: used,
        has_expired: false,
        failure: None,
    };
    expiries.extend(lifetime.map(expiry).map(|it| (project.into(), it)));
    if expiries.len() > MAX_EXPIRIES {
        refuse!("{MAX_EXPIRIES} projects are waiting to expire; deploy again once some have");
    }
    Ok(())
}

fn refuse_if_permanent(write: &Write, project: &str, is_new: bool) -> Result<()> {
    if !is_new {
        reject!(
            Invalid,
            "project {project} was not created with --expires, and so cannot expire; leave the \
             flag out, or name another project with -p"
        );
    }
    // One that is only named after it may have been imported for it.
    let is_its_data = |(name, it): &(&String, &Volume)| {
        let is_named_so = name.strip_prefix(project).is_some_and(|it| it.starts_with('_'));
        it.projects.contains(project) || is_named_so && it.projects.is_empty() && !*it.is_copy
    };
    let left = text::list(write.catalog.volumes.0.iter().filter(is_its_data).map(|(name, _)| name));
    if !left.is_empty() {
        reject!(
            Invalid,
            "project {project} cannot expire, because that would delete the existing volumes \
             {left}; delete them first, or name another project with -p"
        );
    }
    Ok(())
}

pub fn change(write: &mut Write, project: &str, command: &ExpiryCommand) -> Result<()> {
    let outdated = || Rejection::Outdated(format!("project {project} has been deployed again"));
    let expiries = Arc::make_mut(&mut write.catalog.expiries);
    let expiry = expiries.get_mut(project).ok_or_else(outdated)?;
    match command {
        ExpiryCommand::Begin { at, order } if *at == expiry.at => {
            (expiry.has_expired, expiry.failure) = (true, None);
            write.event(None, CatalogEvent::ProjectExpired(project.into()));
            removal::remove(write, order)?;
        }
        ExpiryCommand::Fail(why) => {
            expiry.failure = Some(text::clip(why, 1024));
            write.event(None, CatalogEvent::ExpiryFailed(project.into(), why.into()));
        }
        ExpiryCommand::Finish if expiry.has_expired => {
            expiries.remove(project);
            let domains = &mut write.catalog.domains.by_host;
            for (host, _) in domains.clone().iter().filter(|(_, it)| it.project == project) {
                domains.remove(host);
            }
            let facts = Arc::make_mut(&mut write.catalog.facts.by_key);
            facts.retain(|key, _| key.project.as_deref() != Some(project));
        }
        ExpiryCommand::Begin { .. } | ExpiryCommand::Finish => return Err(outdated()),
    }
    Ok(())
}
