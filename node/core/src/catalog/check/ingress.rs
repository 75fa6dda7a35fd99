//! The ingress's rules: a host and path belong to one project, and the HTTP and HTTPS ports to the
//! gateway. They are not part of `apply`, because a later version may understand more labels.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{
        Catalog, Command, Receipt, Rejection, RemovalOrder, Result, refuse,
        view::{
            contents::read_secret,
            ingress::{ServiceIngress, ingress_rules},
        },
    },
    codec::Feature,
    ids::ServiceId,
    ingress::{self, Path},
    model::{Protocol, Service, Tls, password_hashes},
};

pub fn check_command(command: &Command) -> Result<()> {
    let Command::Deploy { services, .. } = command else { return Ok(()) };
    services.iter().try_for_each(|spec| {
        spec.check_ingress().map_err(|why| Rejection::invalid(&spec.name, why))
    })
}

/// Refuses only the faults that `command` introduces.
pub fn check_effect(
    before: &Catalog,
    after: &Catalog,
    command: &Command,
    receipt: &Receipt,
) -> Result<()> {
    if let Command::Remove(order) | Command::Deploy { prune: Some(order), .. } = command {
        check_guards_stay(before, order, command)?;
    }
    if !after.has(Feature::Ingress) || !command.affects_ingress() {
        return Ok(());
    }
    let changed: BTreeSet<_> = receipt.services.iter().map(|it| it.id).collect();
    let mut after = after.clone();
    if let Command::Deploy { services, prune: Some(_) } = command {
        // What to prune is decided after the first check, so ignore every service that may go.
        let may_go = |it: &Service| {
            !changed.contains(&it.id)
                && services.iter().all(|new| new.name.project == it.name.project)
        };
        for service in before.services.values().filter(|it| may_go(it)) {
            after.services.remove(&service.id);
        }
    }
    let faults = ingress_faults(&after, &changed);
    let known = if faults.is_empty() { Vec::new() } else { ingress_faults(before, &changed) };
    faults.into_iter().find(|fault| !known.contains(fault)).map_or(Ok(()), Err)
}

/// Dropping Traefik's own service must not open the routers that its entry points have guarded.
fn check_guards_stay(catalog: &Catalog, order: &RemovalOrder, command: &Command) -> Result<()> {
    let specs = if let Command::Deploy { services, .. } = command { &services[..] } else { &[] };
    let (going, staying): (Vec<_>, Vec<_>) = (catalog.services.values())
        .filter(|it| it.removal.is_none() && specs.iter().all(|new| new.name != it.name))
        .partition(|it| order.named.contains(&it.id) || order.cascaded.contains(&it.id));
    let staying = || {
        let deployed = specs.iter().map(|it| &it.settings.labels);
        staying.iter().map(|it| &it.settings.labels).chain(deployed)
    };
    for service in going.into_iter().filter(|_| !order.force) {
        let is_unset = |key: &String| {
            staying()
                .all(|it| ingress::entry_point_labels(it).get(key).is_none_or(|it| it.is_empty()))
        };
        let is_lost = |(key, value): &(String, &str)| {
            ingress::guards_entry_point(key) && !value.is_empty() && is_unset(key)
        };
        let lost = ingress::entry_point_labels(&service.settings.labels).into_iter().find(is_lost);
        if let Some((key, value)) = lost.filter(|_| staying().any(ingress::has_traefik_routers)) {
            refuse!(
                "removing {} would take `{value}` off Traefik's routers; first add the label \
                 `{key}={value}` to a service that stays, or use --force to remove it anyway",
                service.name
            );
        }
    }
    Ok(())
}

/// A rule or a port may pass between the services of one change, `changed`.
fn ingress_faults(catalog: &Catalog, changed: &BTreeSet<ServiceId>) -> Vec<Rejection> {
    let mut all = ingress_rules(catalog);
    all.retain(|it| it.service.removal.is_none());
    let deployed = all.iter_mut().filter(|it| changed.contains(&it.service.id));
    deployed.for_each(|it| it.revisions.truncate(1));
    // Existing holders come first, so that they win a conflict.
    all.sort_by_key(|it| changed.contains(&it.service.id));
    let secrets = all.iter().flat_map(|it| unusable_secrets(catalog, it.service));
    let ports = port_clashes(catalog, &all, changed);
    let clashes = rule_clashes(&all).into_iter().chain(ports).map(Rejection::Refused);
    secrets.map(Rejection::Invalid).chain(clashes).collect()
}

fn unusable_secrets(catalog: &Catalog, service: &Service) -> Vec<String> {
    let mut faults = Vec::new();
    for rule in service.target().networking.ingress.iter() {
        let users = rule.basic_auth.iter().filter_map(|it| read_secret(catalog, it).ok());
        let missing = rule.secrets().filter_map(|it| read_secret(catalog, it).err());
        let whys = missing.chain(users.filter_map(|it| password_hashes(&it).err()));
        faults.extend(whys.map(|why| format!("{}, for {}: {why}", service.name, rule.host)));
    }
    faults
}

fn port_clashes(
    catalog: &Catalog,
    all: &[ServiceIngress],
    changed: &BTreeSet<ServiceId>,
) -> Vec<String> {
    let Some(user) = all.iter().find(|it| it.rules().next().is_some()) else {
        return Vec::new();
    };
    let settings = &catalog.settings.ingress;
    let own = [("http-port", settings.http_port), ("https-port", settings.https_port)];
    let mut clashes = Vec::new();
    for service in catalog.services.values().filter(|it| it.removal.is_none()) {
        let is_changed = changed.contains(&service.id);
        let templates = service.templates_in_use().take(if is_changed { 1 } else { usize::MAX });
        for port in templates.flat_map(|it| it.ports()).filter(|it| it.protocol == Protocol::Tcp) {
            let clash = own.iter().find(|(_, it)| port.published == Some(*it));
            let Some((setting, number)) = clash else { continue };
            clashes.push(format!(
                "{} publishes port {number}, which the ingress of {} needs on every node; publish \
                 another port, or change the ingress's with `meshnode settings set {setting} N`",
                service.name, user.service.name
            ));
        }
    }
    clashes
}

fn rule_clashes(all: &[ServiceIngress]) -> Vec<String> {
    let (mut holders, mut certificates) = (BTreeMap::new(), BTreeMap::new());
    let mut clashes = Vec::new();
    for ingress in all {
        let name = &ingress.service.name;
        for rule in ingress.rules().filter(|rule| rule.target.is_some() || !rule.host.is_empty()) {
            // Within a project, Traefik's routers may overlap: their priorities decide.
            let is_from_file = matches!(rule.path, Path::Under(_));
            let (holder, was_from_file) =
                *holders.entry(rule.address()).or_insert((name, is_from_file));
            if holder.project != name.project || holder != name && (is_from_file || was_from_file) {
                clashes.push(format!(
                    "{name} cannot take {}: {holder} has it; choose another host or path",
                    rule.address()
                ));
            }
        }
        for rule in ingress.current().rules.iter().filter(|it| matches!(it.tls, Tls::Own { .. })) {
            let (holder, tls) = *certificates.entry(&rule.host).or_insert((name, &rule.tls));
            if *tls != rule.tls {
                clashes.push(format!(
                    "{name} and {holder} give {} different certificates; use the same one in both",
                    rule.host
                ));
            }
        }
    }
    clashes
}
