//! The ingress's rules: a host and path belong to one project, and the HTTP and HTTPS ports to the
//! gateway. They are not part of `apply`, because a later version may understand more labels.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    catalog::{
        Catalog, Command, IngressCommand, Receipt, Rejection, RemovalOrder, Result, refuse, reject,
        view::{
            contents::read_secret,
            domains::HostOwners,
            ingress::{ServiceIngress, ingress_rules},
        },
    },
    codec::Feature,
    ids::{ServiceId, ServiceName},
    ingress::{self, Path},
    model::{IngressRule, Protocol, Service, ServiceSpec, Tls, password_hashes},
};

const MAX_ALLOWED: usize = 256;

pub fn check_command(command: &Command) -> Result<()> {
    let Command::Deploy { services, .. } = command else { return Ok(()) };
    services.iter().try_for_each(|spec| {
        let checked = spec.check_ingress().and(spec.check_sleep());
        checked.map_err(|why| Rejection::invalid(&spec.name, why))
    })
}

/// The rules about `command` whose refusals may name any project.
pub fn check_in_mesh(catalog: &Catalog, command: &Command) -> Result<()> {
    match command {
        Command::Deploy { services, .. } => {
            let fault = deploy_fault(catalog, services);
            fault.map_or(Ok(()), |it| Err(Rejection::Invalid(format!("{} {}", it.service, it.why))))
        }
        Command::Ingress(IngressCommand::AddHost { host, project, .. }) => {
            check_host_is_free(catalog, host, project)
        }
        Command::Ingress(IngressCommand::Maintain(id, Some(maintenance))) => {
            if maintenance.allowed.len() > MAX_ALLOWED {
                reject!(Invalid, "at most {MAX_ALLOWED} addresses can be let through");
            }
            let Some(service) = catalog.services.get(id) else { return Ok(()) };
            let all = ingress_rules(catalog);
            if !all.iter().any(|it| it.service.id == *id && it.rules().next().is_some()) {
                refuse!(
                    "{} has no ingress rule to show a maintenance page on; `meshnode suspend` \
                     stops a service",
                    service.name
                );
            }
            Ok(())
        }
        _ => Ok(()),
    }
}

/// What is wrong with one of a deploy's rules, given the rest of the mesh.
pub struct RuleFault {
    pub service: ServiceName,
    /// The rule's position among the service's, and its key.
    pub rule: usize,
    pub key: &'static str,
    pub why: String,
}

/// `visible` is what the caller may see, and the message names nothing else.
pub fn deploy_fault(visible: &Catalog, specs: &[ServiceSpec]) -> Option<RuleFault> {
    let (catalog, with_rules) =
        (visible.whole(), specs.iter().filter(|it| !it.template.networking.ingress.is_empty()));
    with_rules.clone().next()?;
    let all = ingress_rules(catalog);
    let others = all.iter().filter(|it| {
        it.service.removal.is_none() && specs.iter().all(|new| new.name != it.service.name)
    });
    let holders = BTreeMap::from_iter(
        others.flat_map(|it| it.rules().map(|rule| (rule.address(), &it.service.name))),
    );
    let taken = |name: &ServiceName, rule: &IngressRule| {
        let address = format!("{}{}", rule.host, rule.path);
        let holder = holders.get(&address).filter(|it| it.project != name.project)?;
        let holder = match visible.service_named(holder) {
            Some(_) => holder.to_string(),
            None => "another project".into(),
        };
        Some(format!("cannot take {address}: {holder} has it; choose another host or path"))
    };
    let added = |IngressRule { host, .. }: &IngressRule| {
        catalog.domains.by_host.contains_key(host).then(|| {
            format!("cannot take {host}, which is an added host; `meshnode ingress rm` frees it")
        })
    };
    let unknown_login = |rule: &IngressRule| {
        let login = &rule.forward_auth.as_ref()?.service;
        let is_deployed = specs.iter().any(|it| it.name == *login);
        (!is_deployed && catalog.service_named(login).is_none()).then(|| {
            format!("cannot ask the login service {login}, which does not exist; deploy that first")
        })
    };
    with_rules.into_iter().find_map(|ServiceSpec { name, template, .. }| {
        template.networking.ingress.iter().enumerate().find_map(|(position, rule)| {
            let of_host = taken(name, rule).or_else(|| added(rule)).map(|why| ("host", why));
            let (key, why) = of_host.or_else(|| Some(("forward_auth", unknown_login(rule)?)))?;
            Some(RuleFault { service: name.clone(), rule: position, key, why })
        })
    })
}

fn check_host_is_free(catalog: &Catalog, host: &str, project: &str) -> Result<()> {
    let (all, known) = (ingress_rules(catalog), catalog.domains.by_host.get(host));
    let owners = HostOwners::of(&all);
    if owners.exactly(host).any(|it| it == project) {
        reject!(Invalid, "{host} has rules of its own; choose another host");
    }
    if owners.serving(host).iter().any(|it| *it != project)
        || known.is_some_and(|it| it.project != project)
    {
        reject!(Invalid, "another project has the host {host}; choose another host");
    }
    Ok(())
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
    let ports = ports.into_iter().chain(dns_port_clashes(catalog, &all)).map(Rejection::Refused);
    secrets.map(Rejection::Invalid).chain(rule_clashes(catalog, &all)).chain(ports).collect()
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

fn dns_port_clashes(catalog: &Catalog, all: &[ServiceIngress]) -> Vec<String> {
    let settings = &catalog.settings.ingress;
    let user = all.iter().find(|it| it.rules().any(|it| it.tls == Tls::Dns(())));
    let Some(user) = user.filter(|_| settings.acme_dns_command.is_none()) else {
        return Vec::new();
    };
    let port = settings.acme_dns_port();
    let staying = catalog.services.values().filter(|it| it.removal.is_none());
    let publishers = staying.filter(|it| it.target().ports().any(|it| it.published == Some(port)));
    let clash = |it: &Arc<Service>| {
        format!(
            "{} publishes port {port}, on which every node answers the DNS challenges of {}; \
             publish another port, or set `acme-dns-command`",
            it.name, user.service.name
        )
    };
    publishers.map(clash).collect()
}

fn rule_clashes(catalog: &Catalog, all: &[ServiceIngress]) -> Vec<Rejection> {
    let (mut holders, mut certificates) = (BTreeMap::new(), BTreeMap::new());
    let mut clashes = Vec::new();
    for ingress in all {
        let name = &ingress.service.name;
        for rule in ingress.rules().filter(|rule| rule.target.is_some() || !rule.host.is_empty()) {
            // Within a project, Traefik's routers may overlap: their priorities decide.
            let is_from_file = matches!(rule.path, Path::Under(_));
            let (holder, was_from_file) =
                *holders.entry(rule.address()).or_insert((name, is_from_file));
            let taken_by = |holder: &dyn std::fmt::Display| {
                let address = rule.address();
                format!(
                    "{name} cannot take {address}: {holder} has it; choose another host or path"
                )
            };
            if holder.project != name.project {
                clashes.push(Rejection::Invalid(taken_by(holder)));
            } else if holder != name && (is_from_file || was_from_file) {
                clashes.push(Rejection::Refused(taken_by(holder)));
            } else if catalog.domains.by_host.contains_key(&rule.host) {
                clashes.push(Rejection::Invalid(taken_by(&"an added host")));
            }
        }
        for rule in ingress.current().rules.iter().filter(|it| matches!(it.tls, Tls::Own { .. })) {
            let (holder, tls) = *certificates.entry(&rule.host).or_insert((name, &rule.tls));
            if *tls != rule.tls {
                clashes.push(Rejection::Refused(format!(
                    "{name} and {holder} give {} different certificates; use the same one in both",
                    rule.host
                )));
            }
        }
    }
    clashes
}
