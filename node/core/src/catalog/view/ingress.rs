//! The ingress rules in force, from the services' files and labels.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    catalog::{Catalog, state},
    ids::RevisionNo,
    ingress::{self, Reading, Rule, Source},
    model::{Service, Tls},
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
    ingress_rules_with(catalog, true)
}

/// Without Traefik's entry points, the rules are what the services' own labels ask for.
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

/// The hosts that are to have a certificate from the authority.
pub fn hosts_to_certify(catalog: &Catalog) -> BTreeSet<String> {
    let all = ingress_rules(catalog);
    let rules = || all.iter().filter(|it| it.service.removal.is_none()).flat_map(|it| it.rules());
    let own: BTreeSet<_> =
        rules().filter(|it| matches!(it.tls, Tls::Own { .. })).map(|it| &it.host).collect();
    let hosts = rules().filter(|it| it.tls == Tls::Auto).map(|it| &it.host);
    hosts.filter(|host| state::is_orderable(host) && !own.contains(host)).cloned().collect()
}
