//! The ingress rules in force, from the services' files and labels.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    catalog::Catalog,
    ids::{RevisionNo, ServiceName},
    ingress::{self, Login, Reading, Rule, Source, Step},
    model::Service,
};

/// The rules of one service.
pub struct ServiceIngress<'a> {
    pub service: &'a Service,
    /// For each revision in use, the current one first.
    pub revisions: Vec<(RevisionNo, Reading)>,
}

impl ServiceIngress<'_> {
    /// The current revision's rules, and those that only older tasks still have.
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        let mut seen = BTreeSet::new();
        let rules = self.revisions.iter().flat_map(|(_, it)| &it.rules);
        rules.filter(move |rule| seen.insert(rule.key()))
    }

    pub fn current(&self) -> &Reading {
        &self.revisions[0].1
    }
}

/// The labels of the current revision, plus the middlewares that the latest deploy put on Traefik's
/// entry points. Other services' routers depend on those, so no rollback may remove them. None if
/// there are none to add.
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

/// The rules of each service that has ingress rules or Traefik labels.
pub fn ingress_rules(catalog: &Catalog) -> Vec<ServiceIngress<'_>> {
    let mut all = ingress_rules_with(catalog, true);
    let readings = all.iter_mut().flat_map(|it| &mut it.revisions);
    readings.for_each(|(_, reading)| resolve_logins(catalog.whole(), reading));
    all
}

/// The rules as they are written, before their login services are looked up. Without Traefik's
/// entry points, they are what the services' own labels ask for.
pub fn ingress_rules_with(catalog: &Catalog, entry_points: bool) -> Vec<ServiceIngress<'_>> {
    let (mut owners, mut sources) = (Vec::new(), Vec::new());
    let labelled = catalog.services.values().filter(|_| catalog.settings.ingress.traefik_labels);
    let guarded = BTreeMap::from_iter(
        labelled.filter_map(|it| Some((it.id, labels_with_latest_guards(it)?))),
    );
    for service in catalog.services.values() {
        let labels = |revision| {
            let current =
                guarded.get(&service.id).filter(|_| revision == service.current_revision());
            current.unwrap_or(service.labels_of(revision))
        };
        let source = |revision| Source {
            name: &service.name,
            template: service.template(revision),
            labels: catalog.settings.ingress.traefik_labels.then(|| labels(revision)),
        };
        let has_any = |it: Source| {
            !it.template.networking.ingress.is_empty()
                || it.labels.is_some_and(ingress::has_traefik_labels)
        };
        if service.revisions.keys().copied().map(source).any(has_any) {
            let current = service.current_revision();
            let older = service.revisions_in_use().filter(|it| *it != current);
            // Ignore the target of a rollout that was aborted before any task ran it.
            let older = older.filter(|it| service.tasks.values().any(|task| task.revision == *it));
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

/// The login service that `name` stands for. Traefik's labels may give any of its DNS names.
pub fn login_service<'a>(catalog: &'a Catalog, name: &'a ServiceName) -> Option<&'a Service> {
    let is_known_so = |service: &&Arc<Service>| {
        let (ServiceName { project, name: own }, template) = (&service.name, service.target());
        let mut aliases = template.networking.networks.values().flat_map(|it| &it.aliases);
        name.name == format!("{project}_{own}") || aliases.any(|it| *it == name.name)
    };
    let by_alias = || catalog.services_of(&name.project).find(is_known_so);
    catalog.service_named(name).or_else(by_alias).map(|it| &**it)
}

/// Gives each login service its own name, and closes the rules whose service does not exist.
fn resolve_logins(catalog: &Catalog, reading: &mut Reading) {
    for rule in &mut reading.rules {
        let mut missing = None;
        for step in &mut rule.steps {
            let Step::Login(Login { at, .. }) = step else { continue };
            match login_service(catalog, &at.service).map(|it| it.name.clone()) {
                Some(name) => at.service = name,
                None => missing = Some(at.service.clone()),
            }
        }
        if let Some(name) = missing {
            let address = rule.address();
            reading.problems.push(format!(
                "{address} is closed, because its login service {name} does not exist"
            ));
            rule.steps.retain(|it| !matches!(it, Step::Login(_)));
            rule.target = None;
        }
    }
}
