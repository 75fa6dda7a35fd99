//! Changes to the ingress that need no deploy: added hosts, maintenance and waking up.

use std::sync::Arc;

use super::Write;
use crate::{
    catalog::{
        DnsState, Domain, Effect, IngressCommand, MAX_DOMAINS, Result, Submission, refuse, reject,
    },
    ids::ServiceId,
    model::{CatalogEvent, Maintenance, Sleep},
    text,
};

pub fn change(write: &mut Write, command: &IngressCommand) -> Result<Vec<Submission>> {
    match command {
        IngressCommand::AddHost { host, like, project } => add_host(write, host, like, project)?,
        IngressCommand::RemoveHost(host) => {
            if write.catalog.domains.by_host.remove(host).is_none() {
                reject!(NotFound, "{host} is not an added host; `meshnode ingress ls` lists them");
            }
            write.event(None, CatalogEvent::HostRemoved(host.into()));
        }
        IngressCommand::RecordDns(states) => {
            for (host, state) in states {
                if let Some(domain) = write.catalog.domains.by_host.get_mut(host) {
                    Arc::make_mut(domain).dns = *state;
                }
            }
        }
        IngressCommand::Maintain(id, wanted) => return Ok(vec![maintain(write, *id, wanted)?]),
        IngressCommand::Wake(id) => {
            let mut service = write.service(*id)?;
            if service.is_asleep() {
                *service.sleep = Sleep::Waking;
                write.event(Some(&service.name), CatalogEvent::WokenByRequest);
                write.put(service);
            }
        }
    }
    Ok(Vec::new())
}

fn add_host(write: &mut Write, host: &str, like: &str, project: &str) -> Result<()> {
    let domains = &mut write.catalog.domains.by_host;
    let known = domains.get(host);
    if known.is_some_and(|it| (&*it.like, &*it.project) == (like, project)) {
        return Ok(());
    }
    if known.is_none() && domains.len() >= MAX_DOMAINS {
        refuse!("the mesh has {MAX_DOMAINS} added hosts; remove one with `meshnode ingress rm`");
    }
    let (like, project, dns) = (like.to_owned(), project.into(), DnsState::Unchecked);
    let event = CatalogEvent::HostAdded(host.into(), (&like).into());
    domains.insert(host.into(), Arc::new(Domain { like, project, added_at: write.now, dns }));
    write.event(None, event);
    Ok(())
}

fn maintain(write: &mut Write, id: ServiceId, wanted: &Option<Maintenance>) -> Result<Submission> {
    let mut service = write.open_service(id)?;
    if service.maintenance.as_deref() == wanted.as_ref() {
        return Ok(service.submission(Effect::Nothing, Vec::new()));
    }
    *service.maintenance = wanted.clone().map(Arc::new);
    let event = match wanted {
        None => CatalogEvent::MaintenanceEnded,
        Some(it) if it.allowed.is_empty() => CatalogEvent::MaintenanceBegan("no visitor".into()),
        Some(it) => CatalogEvent::MaintenanceBegan(text::list(&it.allowed).into()),
    };
    write.event(Some(&service.name), event);
    Ok(write.submit(service, Effect::Reconfigure, vec!["maintenance".into()]))
}
