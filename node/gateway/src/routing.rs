//! The routing table, in the form that serves requests.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    net::IpAddr,
    sync::Arc,
};

use bytes::Bytes;
use ipnet::IpNet;
use mesh_core::{
    ids::ServiceId,
    ingress::{Path, Schemes},
    model::{DNS_PORT, Protocol},
    routes::{self, Backends, Listener, RouteChanges},
    signals::{Activity, Counts, Responses, RouteQuery, RouteReport},
};
use mesh_os::data_dir::{DataDir, create_private};
use mesh_wire::gateway::Table;
use parking_lot::Mutex;

use crate::{
    backend::{Members, Pool, Registry},
    ingress::{self, Hosts, Route, Setting, Step},
    observe::{self, Entrance, Observer},
    sockets::on_each_address,
};

#[derive(Default)]
pub struct Routing {
    pub listeners: BTreeMap<Listener, Purpose>,
    pub hosts: Hosts,
    pub challenges: BTreeMap<String, String>,
    /// The texts of each `_acme-challenge` name.
    pub dns_challenges: BTreeMap<String, Vec<String>>,
    trusted_proxies: Vec<IpNet>,
}

#[derive(Clone)]
pub enum Purpose {
    /// A port whose bytes are relayed unchanged.
    Relay(Arc<Pool>),
    /// A port that is balanced by request.
    Http(Arc<Route>),
    Ingress {
        is_tls: bool,
    },
    Names,
    DnsChallenges,
}

impl Routing {
    pub fn trusts(&self, address: IpAddr) -> bool {
        self.trusted_proxies.iter().any(|it| it.contains(&address))
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum PoolKey {
    Port(Listener),
    Rule(ServiceId, String, Path, Schemes),
    /// A login service, and its port.
    Login(ServiceId, Option<u16>),
}

type TablePool = (ServiceId, Arc<Members>);

/// State that survives table changes: connections, waiting clients, counters and logs.
pub struct Resources {
    data: DataDir,
    pub backends: Registry,
    pools: Generations<PoolKey, Pool>,
    /// The pools for each of the table's ingress pools, by index.
    rule_pools: BTreeMap<usize, Vec<Arc<Pool>>>,
    responses: Generations<ServiceId, Mutex<Responses>>,
    /// What `responses` were when their activity was last taken.
    taken: BTreeMap<ServiceId, Responses>,
    observers: Generations<ServiceId, Observer>,
    entrances: BTreeMap<ServiceId, Vec<Entrance>>,
    access_logs: Generations<ServiceId, mesh_log::Writer>,
}

/// Keeps a value for as long as each table in turn asks for it.
struct Generations<K, V> {
    current: BTreeMap<K, Arc<V>>,
    next: BTreeMap<K, Arc<V>>,
}

impl<K, V> Default for Generations<K, V> {
    fn default() -> Self {
        Self { current: BTreeMap::new(), next: BTreeMap::new() }
    }
}

impl<K: Ord, V> Generations<K, V> {
    fn keep(&mut self, key: K, make: impl FnOnce() -> V) -> Arc<V> {
        let kept = self.current.remove(&key);
        self.next.entry(key).or_insert_with(|| kept.unwrap_or_else(|| Arc::new(make()))).clone()
    }

    /// Starts the next generation, and returns the values that were not kept.
    fn advance(&mut self) -> BTreeMap<K, Arc<V>> {
        std::mem::replace(&mut self.current, std::mem::take(&mut self.next))
    }
}

impl Resources {
    pub fn new(data: DataDir) -> Self {
        let (backends, pools, rule_pools, responses) = Default::default();
        let (taken, observers, entrances, access_logs) = Default::default();
        Self {
            data,
            backends,
            pools,
            rule_pools,
            responses,
            taken,
            observers,
            entrances,
            access_logs,
        }
    }

    pub fn responses(&self) -> BTreeMap<ServiceId, Responses> {
        self.responses.current.iter().map(|(service, it)| (*service, it.lock().clone())).collect()
    }

    pub fn take_activity(&mut self) -> BTreeMap<ServiceId, Activity> {
        let take = |(service, responses): (&ServiceId, &Arc<Mutex<Responses>>)| {
            let late_failures = self.observers.current.get(service)?.take_late_failures();
            let (responses, taken) = (responses.lock(), self.taken.entry(*service).or_default());
            (*responses != *taken || late_failures > 0).then(|| {
                let earlier = std::mem::replace(taken, responses.clone());
                (*service, responses.since(&earlier, late_failures))
            })
        };
        self.responses.current.iter().filter_map(take).collect()
    }

    pub fn counts(&self, service: ServiceId) -> Option<Counts> {
        self.observers.current.get(&service).map(|it| it.counts())
    }

    pub fn count_routes(
        &self,
        service: ServiceId,
        query: &RouteQuery,
    ) -> Option<(Counts, RouteReport)> {
        let entrances = self.entrances.get(&service).map_or(&[][..], Vec::as_slice);
        Some(observe::answer_query(self.observers.current.get(&service)?, entrances, query))
    }

    pub fn routing(&mut self, table: &Table) -> Routing {
        let ingress = &table.ingress;
        let mut listeners = BTreeMap::new();
        self.entrances.clear();
        listeners.extend(ingress.http.map(|it| (it, Purpose::Ingress { is_tls: false })));
        listeners.extend(ingress.https.map(|it| (it, Purpose::Ingress { is_tls: true })));
        listeners
            .extend(table.ports.iter().map(|(listener, it)| (*listener, self.port(*listener, it))));
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let listener = |ip| Listener { ip: Some(IpAddr::V4(ip)), port: DNS_PORT, protocol };
            listeners.extend(table.name_server.map(|ip| (listener(ip), Purpose::Names)));
            let public = ingress.dns_challenges.iter().flat_map(|it| on_each_address(it.listener));
            listeners
                .extend(public.map(|it| (Listener { protocol, ..it }, Purpose::DnsChallenges)));
        }
        let pools: Vec<_> =
            ingress.pools.iter().map(|it| (it.service, self.backends.members(it))).collect();
        let (mut hosts, https_port) = (Hosts::default(), ingress.https.map_or(443, |it| it.port));
        self.rule_pools.clear();
        for (host, routes) in &ingress.hosts {
            let route = |it: &routes::Route| self.route(it, &pools, https_port);
            hosts.insert(host, routes.iter().filter_map(route).collect());
        }
        hosts.aliases.clone_from(&ingress.aliases);

        self.pools.advance().values().for_each(|pool| pool.set(Arc::default()));
        self.responses.advance().keys().for_each(|it| _ = self.taken.remove(it));
        self.observers.advance();
        self.access_logs.advance();
        self.delete_unused_logs();
        Routing {
            listeners,
            hosts,
            challenges: ingress.challenges.clone(),
            dns_challenges: ingress
                .dns_challenges
                .0
                .clone()
                .map(|it| it.records)
                .unwrap_or_default(),
            trusted_proxies: ingress.trusted_proxies.clone(),
        }
    }

    /// Once this returns, no task that `changes` drop gets a new connection or request.
    pub async fn change(&mut self, changes: &RouteChanges) {
        let ports = changes.listeners.iter().filter_map(|(listener, wanted)| {
            Some((std::slice::from_ref(self.pools.current.get(&PoolKey::Port(*listener))?), wanted))
        });
        let rules = changes
            .pools
            .iter()
            .filter_map(|(place, wanted)| Some((&self.rule_pools.get(place)?[..], wanted)));
        let mut former = Vec::new();
        for (pools, wanted) in ports.chain(rules) {
            let members = self.backends.members(wanted);
            for pool in pools {
                let old = pool.members().clone();
                former.extend(old.backends.iter().chain(&old.withheld).cloned());
                pool.set(members.clone());
            }
        }
        self.backends.withdraw_unwanted(former).await;
    }

    /// The pool for `key`, with the members of the table's pool at `place`.
    fn rule_pool(&mut self, key: PoolKey, place: usize, (_, members): &TablePool) -> Arc<Pool> {
        let pool = self.pools.keep(key, Pool::default);
        pool.set(members.clone());
        self.rule_pools.entry(place).or_default().push(pool.clone());
        pool
    }

    fn port(&mut self, listener: Listener, wanted: &Backends) -> Purpose {
        let pool = self.pools.keep(PoolKey::Port(listener), Pool::default);
        pool.set(self.backends.members(wanted));
        if !wanted.is_http {
            return Purpose::Relay(pool);
        }
        let route = Arc::new(Route {
            path: Path::Under(String::new()),
            schemes: Schemes::Both,
            steps: Vec::new(),
            pool: Some(pool),
            sticky_cookie: None,
            responses: self.responses.keep(wanted.service, Mutex::default),
            observer: self.observers.keep(wanted.service, Observer::default),
            access_log: None,
            error_page: None,
        });
        self.add_entrance(wanted.service, "", &route);
        Purpose::Http(route)
    }

    fn add_entrance(&mut self, service: ServiceId, host: &str, route: &Arc<Route>) {
        let Some(pool) = route.pool.clone() else { return };
        let (path, route) = (route.path.clone(), route.clone());
        let is_https = route.schemes == Schemes::Https || route.requires_https();
        let rewrite = Box::new(move |request: &mut _| ingress::rewrite_path(&route.steps, request));
        let entrance = Entrance { host: host.into(), path, is_https, pool, rewrite };
        self.entrances.entry(service).or_default().push(entrance);
    }

    fn route(
        &mut self,
        routes::Route { rule, pool: place }: &routes::Route,
        pools: &[TablePool],
        https_port: u16,
    ) -> Option<Arc<Route>> {
        let own @ (service, _) = pools.get(*place)?;
        let key = PoolKey::Rule(*service, rule.host.clone(), rule.path.clone(), rule.schemes);
        let pool = self.rule_pool(key, *place, own);
        let login_pool = &mut |place: usize, port| {
            let login @ (service, _) = pools.get(place)?;
            Some(self.rule_pool(PoolKey::Login(*service, port), place, login))
        };
        let mut setting = Setting { service: *service, rule, https_port, login_pool };
        let steps: Option<Vec<_>> =
            rule.steps.iter().map(|it| Step::new(it, &mut setting)).collect();
        let open_log = || {
            let directory = self.data.access_log(*service);
            let _ = create_private(&directory);
            mesh_log::Writer::start(directory)
        };
        let route = Arc::new(Route {
            path: rule.path.clone(),
            schemes: rule.schemes,
            pool: (steps.is_some() && rule.target.is_some()).then_some(pool),
            steps: steps.unwrap_or_default(),
            sticky_cookie: rule.target.as_ref().and_then(|it| it.sticky_cookie.clone()),
            responses: self.responses.keep(*service, Mutex::default),
            observer: self.observers.keep(*service, Observer::default),
            access_log: rule.access_log.then(|| self.access_logs.keep(*service, open_log)),
            error_page: rule
                .error_page
                .0
                .clone()
                .map(|it| Bytes::from_owner(Arc::<[u8]>::from(it))),
        });
        self.add_entrance(*service, &rule.host, &route);
        Some(route)
    }

    fn delete_unused_logs(&self) {
        let used: BTreeSet<_> =
            self.access_logs.current.keys().map(|it| self.data.access_log(*it)).collect();
        let all = fs::read_dir(self.data.access_logs()).into_iter().flatten().flatten();
        all.map(|it| it.path())
            .filter(|it| !used.contains(it))
            .for_each(|it| _ = fs::remove_dir_all(it));
    }
}
