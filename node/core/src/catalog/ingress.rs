//! The mesh's ingress rules. A host and path belong to one project, and the two ports to the gateway.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
};

use super::{Catalog, Command, Proposal, Rejection, RemovalOrder, ServiceCommand, Setting};
use crate::{
    codec::FIRST_FORMAT,
    ids::{RevisionNo, ServiceId},
    ingress::{self, Path, Reading, Rule, Source},
    model::{ContentKind, Protocol, SecretSource, Service, Tls, password_hashes},
};

/// The rules of one service.
pub struct ServiceIngress<'a> {
    pub service: &'a Service,
    /// For each revision in use, the current one first.
    pub revisions: Vec<(RevisionNo, Reading)>,
}

impl ServiceIngress<'_> {
    /// The current revision's, and those that only older tasks still have.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let mut seen = BTreeSet::new();
        self.revisions
            .iter()
            .flat_map(|(_, it)| &it.rules)
            .filter(move |rule| seen.insert(rule.key()))
    }

    pub fn current(&self) -> &Reading {
        &self.revisions[0].1
    }
}

/// Those of its current revision, with what its latest deploy put on Traefik's entry points. Other
/// services' routers depend on that, so no rollback may take it off. Nothing if it has none to add.
fn labels_with_latest_guards(service: &Service) -> Option<BTreeMap<String, String>> {
    let mut guards = ingress::entry_point_labels(&service.settings.labels);
    guards.retain(|key, value| ingress::guards_entry_point(key) && !value.is_empty());
    if guards.is_empty() {
        return None;
    }
    let mut labels = service.labels_of(service.current_revision()).clone();
    labels.extend(guards.into_iter().map(|(key, value)| (key, value.into())));
    Some(labels)
}

impl Catalog {
    /// Of each service that has any rule or label for it.
    pub fn ingress(&self) -> Vec<ServiceIngress<'_>> {
        self.ingress_with(true)
    }

    /// Without Traefik's entry points, the rules are what the services' own labels ask for.
    pub fn ingress_with(&self, entry_points: bool) -> Vec<ServiceIngress<'_>> {
        let (mut owners, mut sources) = (Vec::new(), Vec::new());
        let labelled = self.services.values().filter(|_| self.settings.ingress.traefik_labels);
        let guarded = BTreeMap::from_iter(
            labelled.filter_map(|it| Some((it.id, labels_with_latest_guards(it)?))),
        );
        for service in self.services.values() {
            let labels = |revision| {
                let current =
                    guarded.get(&service.id).filter(|_| revision == service.current_revision());
                current.unwrap_or(service.labels_of(revision))
            };
            let source = |revision| Source {
                name: &service.name,
                template: service.template(revision),
                labels: self.settings.ingress.traefik_labels.then(|| labels(revision)),
            };
            let has_any = |it: Source| {
                !it.template.networking.ingress.is_empty()
                    || it.labels.is_some_and(ingress::has_traefik_labels)
            };
            if service.revisions.keys().copied().map(source).any(has_any) {
                let current = service.current_revision();
                let older = service.revisions_in_use().filter(|it| *it != current);
                // The target of a rollout that was given up before any task had it has no say.
                let older =
                    older.filter(|it| service.tasks.values().any(|task| task.revision == *it));
                let revisions: Vec<_> = [current].into_iter().chain(older).collect();
                sources.extend(revisions.iter().copied().map(source));
                owners.push((&**service, revisions));
            }
        }
        let mut readings = ingress::read_with(&sources, entry_points).into_iter();
        let gather = |(service, revisions): (_, Vec<_>)| ServiceIngress {
            service,
            revisions: revisions.into_iter().zip(&mut readings).collect(),
        };
        owners.into_iter().map(gather).collect()
    }

    pub fn secret<'a>(&'a self, source: &'a SecretSource) -> Result<Cow<'a, str>, String> {
        match source {
            SecretSource::Inline(text) => Ok(text.into()),
            SecretSource::Stored(name) => {
                let content = self.contents.get(&(ContentKind::Secret, name.clone()));
                content.map(|it| String::from_utf8_lossy(&it.bytes)).ok_or_else(|| {
                    format!("there is no secret `{name}`; give it with `meshnode secret set {name} FILE`")
                })
            }
        }
    }

    /// Refuses what `proposal` would newly get wrong. It is no part of applying it, as a later release
    /// may understand more labels.
    pub(super) fn check_ingress(&self, proposal: &Proposal, format: u8) -> Result<(), Rejection> {
        if let Command::Deploy { services, .. } = &proposal.command {
            for spec in services {
                spec.check_ingress()
                    .map_err(|why| Rejection::Invalid(format!("{}: {why}", spec.name)))?;
            }
        }
        if let Command::Remove(order) | Command::Deploy { prune: Some(order), .. } =
            &proposal.command
        {
            self.check_entry_points_stay(order, &proposal.command)?;
        }
        if format == FIRST_FORMAT || !proposal.command.affects_ingress() {
            return Ok(());
        }
        let mut after = Self { format, ..self.clone() };
        let Ok(receipt) = after.apply(proposal) else { return Ok(()) };
        let changed: BTreeSet<_> = receipt.services.iter().map(|it| it.id).collect();
        if let Command::Deploy { services, prune: Some(_) } = &proposal.command {
            // What to prune is decided after this check, so whatever may go holds nothing.
            let is_beside =
                |it: &Service| services.iter().all(|new| new.name.project == it.name.project);
            for going in
                self.services.values().filter(|it| is_beside(it) && !changed.contains(&it.id))
            {
                after.services.remove(&going.id);
            }
        }
        let faults = after.ingress_faults(&changed);
        let before = if faults.is_empty() { Vec::new() } else { self.ingress_faults(&changed) };
        faults.into_iter().find(|fault| !before.contains(fault)).map_or(Ok(()), Err)
    }

    /// Dropping Traefik's own service must not open the routers that its entry points have guarded.
    fn check_entry_points_stay(
        &self,
        order: &RemovalOrder,
        command: &Command,
    ) -> Result<(), Rejection> {
        let specs =
            if let Command::Deploy { services, .. } = command { &services[..] } else { &[] };
        let (going, staying): (Vec<_>, Vec<_>) = (self.services.values())
            .filter(|it| it.removal.is_none() && specs.iter().all(|new| new.name != it.name))
            .partition(|it| order.named.contains(&it.id) || order.cascaded.contains(&it.id));
        let staying = || {
            let deployed = specs.iter().map(|it| &it.settings.labels);
            staying.iter().map(|it| &it.settings.labels).chain(deployed)
        };
        for service in going.into_iter().filter(|_| !order.force) {
            let is_lost = |(key, value): &(String, &str)| {
                ingress::guards_entry_point(key)
                    && !value.is_empty()
                    && staying().all(|it| {
                        ingress::entry_point_labels(it).get(key).is_none_or(|it| it.is_empty())
                    })
            };
            let lost =
                ingress::entry_point_labels(&service.settings.labels).into_iter().find(is_lost);
            if let Some((key, value)) = lost.filter(|_| staying().any(ingress::has_traefik_routers))
            {
                return Err(Rejection::Refused(format!(
                    "removing {} would take `{value}` off Traefik's routers; first give a service that \
                     stays the label `{key}={value}`, or remove it with --force to do without",
                    service.name
                )));
            }
        }
        Ok(())
    }

    /// A rule or a port may pass between the services of one change, `changed`.
    fn ingress_faults(&self, changed: &BTreeSet<ServiceId>) -> Vec<Rejection> {
        let mut all = self.ingress();
        all.retain(|it| it.service.removal.is_none());
        all.iter_mut()
            .filter(|it| changed.contains(&it.service.id))
            .for_each(|it| it.revisions.truncate(1));
        // The holders first.
        all.sort_by_key(|it| changed.contains(&it.service.id));
        let secrets = all.iter().flat_map(|it| self.unusable_secrets(it.service));
        let ports = self.port_clashes(&all, changed);
        let clashes = rule_clashes(&all).into_iter().chain(ports).map(Rejection::Refused);
        secrets.map(Rejection::Invalid).chain(clashes).collect()
    }

    fn unusable_secrets(&self, service: &Service) -> Vec<String> {
        let mut faults = Vec::new();
        for rule in service.target().networking.ingress.iter() {
            let users = rule.basic_auth.iter().filter_map(|it| self.secret(it).ok());
            let missing = rule.secrets().filter_map(|it| self.secret(it).err());
            let whys = missing.chain(users.filter_map(|it| password_hashes(&it).err()));
            faults.extend(whys.map(|why| format!("{}, for {}: {why}", service.name, rule.host)));
        }
        faults
    }

    fn port_clashes(&self, all: &[ServiceIngress], changed: &BTreeSet<ServiceId>) -> Vec<String> {
        let Some(user) = all.iter().find(|it| it.rules().next().is_some()) else {
            return Vec::new();
        };
        let settings = &self.settings.ingress;
        let mut clashes = Vec::new();
        for service in self.services.values().filter(|it| it.removal.is_none()) {
            let is_changed = changed.contains(&service.id);
            let templates =
                service.templates_in_use().take(if is_changed { 1 } else { usize::MAX });
            for port in
                templates.flat_map(|it| it.ports()).filter(|it| it.protocol == Protocol::Tcp)
            {
                let own = [("http-port", settings.http_port), ("https-port", settings.https_port)];
                let taken = own.into_iter().find(|(_, number)| port.published == Some(*number));
                clashes.extend(taken.map(|(setting, number)| {
                    format!(
                        "{} publishes port {number}, which the ingress of {} needs on every node; \
                         publish another, or move the ingress with `meshnode settings set {setting} N`",
                        service.name, user.service.name
                    )
                }));
            }
        }
        clashes
    }

    /// The services whose ingress uses the stored secret `name`.
    pub fn ingress_users_of(&self, name: &str) -> impl Iterator<Item = &Service> {
        let wanted = SecretSource::Stored(name.into());
        self.services_by_name().map(|it| &**it).filter(move |service| {
            let mut rules = service.templates_in_use().flat_map(|it| it.networking.ingress.iter());
            service.removal.is_none() && rules.any(|rule| rule.secrets().any(|it| *it == wanted))
        })
    }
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
                    "{name} and {holder} give {} different certificates; give the same",
                    rule.host
                ));
            }
        }
    }
    clashes
}

impl Command {
    pub fn affects_ingress(&self) -> bool {
        matches!(
            self,
            Self::Deploy { .. }
                | Self::Service(_, ServiceCommand::Undo { .. })
                | Self::UndoRelease { .. }
                | Self::Set(Setting::Ingress(_) | Setting::EncryptTraffic(_))
                | Self::SetContent { .. }
        )
    }
}
