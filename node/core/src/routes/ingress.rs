//! A node's ingress: each host's rules in order, with the tasks that they lead to.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    backends::{Backends, Entrance, Finder},
    certificates::{DnsChallenges, dns_challenges},
    listeners::Listener,
    rules::GatewayRules,
};
use crate::{
    catalog::{
        Catalog,
        view::{
            domains::{self, HostOwners},
            ingress::ServiceIngress,
        },
    },
    codec::Since,
    ids::{NodeId, RevisionNo, ServiceId},
    ingress::{Login, Path, Reading, Rule, Step},
    model::{AppProtocol, Service, Tls},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ingress {
    /// Each listener is `None` while no rule needs it.
    pub http: Option<Listener>,
    pub https: Option<Listener>,
    /// The first matching route of a host wins. The empty name stands for all other hosts.
    pub hosts: BTreeMap<String, Vec<Route>>,
    pub pools: Vec<Backends>,
    /// The answer to each ACME token.
    pub challenges: BTreeMap<String, String>,
    pub trusted_proxies: Vec<IpNet>,
    /// Each added host, with the host whose routes it has.
    pub aliases: Since<3, BTreeMap<String, String>>,
    pub dns_challenges: Since<3, Option<DnsChallenges>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Route {
    pub rule: Rule,
    /// An index into [`Ingress::pools`].
    pub pool: usize,
}

/// A rule's port and protocol, if given, and whether the image's port wins if it is lower.
type Target = (Option<u16>, Option<AppProtocol>, bool);

/// What an ingress's pools are made from.
#[derive(Default)]
pub(super) struct Pools {
    /// For each pool, the target in each revision that has the pool's rules.
    targets: Vec<BTreeMap<RevisionNo, Target>>,
    in_flux: BTreeSet<ServiceId>,
    /// The pool for each login service and port.
    logins: BTreeMap<(ServiceId, Option<u16>), usize>,
}

impl Pools {
    pub fn backends(&self, place: usize, service: &Service, finder: &Finder) -> Backends {
        finder.backends(service, true, |endpoint, revision| {
            let (port, protocol, yields_to_image) = *self.targets[place].get(&revision)?;
            let first = service.template(revision).networking.targets().next();
            let port = match yields_to_image {
                // The task's node has made the image's port the main one, if that is the lowest.
                true => {
                    port.into_iter().chain(endpoint.main_port.filter(|it| Some(*it) != first)).min()
                }
                false => port,
            };
            Some(Entrance { port: port.or(first).or(endpoint.main_port)?, protocol })
        })
    }

    /// Points `login` to its service's pool, which is added to `all` when it is first needed.
    fn connect(&mut self, login: &mut Login, all: &mut Vec<Backends>, finder: &Finder) {
        let Some(service) = finder.catalog.service_named(&login.at.service) else { return };
        let place = *self.logins.entry((service.id, login.at.port)).or_insert(all.len());
        if place == all.len() {
            let target = (login.at.port, None, false);
            self.targets.push(service.revisions.keys().map(|it| (*it, target)).collect());
            all.push(self.backends(place, service, finder));
        }
        login.pool = Some(place);
    }

    /// Whether an update adds or drops a rule, whose routing then depends on the running tasks.
    pub fn has_rules_in_flux(&self, service: ServiceId) -> bool {
        self.in_flux.contains(&service)
    }
}

pub(super) fn plan(
    catalog: &Catalog,
    me: NodeId,
    all: &[ServiceIngress],
    finder: &Finder,
) -> (Ingress, Pools) {
    let settings = &catalog.settings.ingress;
    let mut ingress =
        Ingress { trusted_proxies: settings.trusted_proxies.clone(), ..Ingress::default() };
    let mut hosts_of_project = BTreeMap::<_, BTreeSet<_>>::new();
    for it in all {
        hosts_of_project
            .entry(&it.service.name.project)
            .or_default()
            .extend(it.rules().map(|it| &it.host));
    }
    let (mut hosts, mut pools) = (BTreeMap::<_, Vec<_>>::new(), Pools::default());
    for it in all {
        let current: BTreeSet<_> = it.current().rules.iter().map(Rule::key).collect();
        let has_current_rules = |reading: &Reading| {
            reading.rules.iter().map(Rule::key).collect::<BTreeSet<_>>() == current
        };
        pools.in_flux.extend(
            (!it.revisions.iter().all(|(_, it)| has_current_rules(it))).then_some(it.service.id),
        );
        let (rules, for_gateway) = (with_pools(it, &mut pools), GatewayRules::new(catalog, it));
        for place in ingress.pools.len()..pools.targets.len() {
            ingress.pools.push(pools.backends(place, it.service, finder));
        }
        for (rule, pool) in rules {
            // A rule that passes from one service to another leads to its new owner.
            let claim =
                (rule.priority, it.service.removal.is_none(), current.contains(&rule.key()));
            if ingress.pools[pool].addresses.is_empty()
                && is_served_by_another_rule(it, rule, finder)
            {
                continue;
            }
            let mut route = Route { rule: for_gateway.of(rule), pool };
            for step in &mut route.rule.steps {
                if let Step::Login(login) = step {
                    pools.connect(login, &mut ingress.pools, finder);
                }
            }
            // A catch-all rule neither takes nor closes another project's hosts.
            let own = hosts_of_project[&it.service.name.project].iter().copied();
            let covered = match rule.host.is_empty() {
                true => own.filter(|host| !host.is_empty() || rule.target.is_some()).collect(),
                false => vec![&rule.host],
            };
            covered.into_iter().for_each(|host| {
                hosts.entry(host).or_default().push((
                    claim,
                    &it.service.name.project,
                    route.clone(),
                ))
            });
        }
    }
    for (host, mut routes) in hosts {
        // Traefik's priorities order one project's routers. Otherwise the longest path wins, except
        // that a closed router comes first, because its real path may be longer than it seems.
        let is_shared = routes.iter().any(|(_, project, _)| *project != routes[0].1);
        let by_length =
            is_shared || routes.iter().any(|(.., it)| matches!(it.rule.path, Path::Under(_)));
        routes.sort_by_key(|(claim, _, Route { rule, .. })| {
            let length = rule.path.text().trim_end_matches('/').len();
            Reverse((by_length.then_some((rule.target.is_none() && !is_shared, length)), *claim))
        });
        ingress.hosts.insert(host.clone(), routes.into_iter().map(|(.., route)| route).collect());
    }
    let Some(node) = catalog.nodes.get(&me).filter(|_| !ingress.hosts.is_empty()) else {
        return (ingress, pools);
    };
    let has_tls = all.iter().flat_map(|it| it.rules()).any(|rule| rule.tls != Tls::Off);
    ingress.http = Some(Listener::tcp(settings.http_port, node));
    ingress.https = has_tls.then(|| Listener::tcp(settings.https_port, node));
    ingress.challenges =
        catalog.certificates.hosts.values().filter_map(|it| it.challenge.clone()).collect();
    let owners = HostOwners::of(all);
    let aliases =
        domains::served(catalog, &owners).map(|(host, it)| (host.clone(), it.like.clone()));
    (*ingress.aliases, *ingress.dns_challenges) =
        (aliases.collect(), dns_challenges(catalog, node, all));
    (ingress, pools)
}

/// Each rule of a service, with its index in `pools`. Only a task whose own revision has a rule
/// gets that rule's requests.
fn with_pools<'a>(ingress: &'a ServiceIngress, pools: &mut Pools) -> Vec<(&'a Rule, usize)> {
    let mut targets = BTreeMap::<_, BTreeMap<_, _>>::new();
    for (revision, reading) in &ingress.revisions {
        for rule in reading.rules.iter().rev() {
            let target = rule
                .target
                .as_ref()
                .map(|it| (*revision, (it.port, it.protocol, it.yields_to_image)));
            targets.entry(rule.key()).or_default().extend(target);
        }
    }
    let mut known = BTreeMap::new();
    let with_pool = |rule: &'a Rule| {
        let by_revision = &targets[&rule.key()];
        let pool = known.entry(by_revision).or_insert_with(|| {
            pools.targets.push(by_revision.clone());
            pools.targets.len() - 1
        });
        (rule, *pool)
    };
    ingress.rules().map(with_pool).collect()
}

/// For a rule that an update adds or drops: whether a revision without it has healthy tasks and a
/// broader rule. While the rule has no task of its own, its requests are better sent there.
fn is_served_by_another_rule(ingress: &ServiceIngress, rule: &Rule, finder: &Finder) -> bool {
    ingress.revisions.iter().any(|(revision, reading)| {
        let covers = |it: &Rule| {
            it.host == rule.host && it.schemes == rule.schemes && it.path.matches(rule.path.text())
        };
        rule.target.is_some()
            && reading.rules.iter().all(|it| it.key() != rule.key())
            && reading.rules.iter().any(covers)
            && finder.has_tasks(ingress.service, *revision)
    })
}
