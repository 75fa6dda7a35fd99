//! What clients asked and were told. One setting serves as a register, which must be linearizable.

use std::{collections::BTreeMap, time::Duration};

use http::StatusCode;
use porcupine_rs::{Model, Operation};
use serde_json::{Value, json};
use tokio::sync::oneshot::{Receiver, error::TryRecvError};

use super::{
    clock,
    host::{Host, Reply},
};

const SETTING: &str = "acme-email";
const ANSWER_WITHIN: u64 = 5000;
/// `run` and `volume move` make a write, and also call other nodes.
const CALLER_ANSWER_WITHIN: u64 = 30_000;
/// `volume failover` waits for a stopped node to count as lost, and for its lease.
const FAILOVER_ANSWER_WITHIN: u64 = 100_000;

#[derive(Default)]
pub struct History {
    waiting: Vec<Request>,
    operations: Vec<Operation<Register>>,
    values_made: u32,
}

struct Request {
    host: usize,
    route: String,
    began: u64,
    /// How long its daemon has been able to work on it.
    waited: u64,
    limit: u64,
    last_seen: u64,
    access: Option<Access>,
    reply: Receiver<Reply>,
}

fn is_run(route: &str) -> bool {
    route.starts_with("POST run/")
}

impl Request {
    /// Some commands first ask the other nodes, and wait longer on a slow network. The daemon uses
    /// the round trip that it has measured when it asks, which a frozen daemon does later.
    fn allow_for_distance(&mut self, host: &Host) {
        let asks_nodes = self.route == "POST deploy" || self.route.ends_with("remove");
        if let Some(handles) = host.handles().filter(|_| asks_nodes) {
            let limit = handles.net.allowing_for_distance(Duration::from_millis(ANSWER_WITHIN));
            self.limit = self.limit.max(limit.as_millis() as u64);
        }
    }
}

#[derive(Clone, Debug)]
enum Access {
    Write(String),
    Read(Option<String>),
}

#[derive(Clone, Debug)]
struct Register;

impl Model for Register {
    type State = Option<String>;
    type Op = Access;
    type Metadata = ();

    fn init() -> Option<String> {
        None
    }

    fn step(held: &Option<String>, access: &Access) -> (bool, Option<String>) {
        match access {
            Access::Write(value) => (true, Some(value.clone())),
            Access::Read(value) => (value == held, held.clone()),
        }
    }
}

impl History {
    pub fn command(&mut self, hosts: &[Host], host: usize, route: &str, body: Value) {
        self.ask(hosts, host, route, body, None);
    }

    pub fn write(&mut self, hosts: &[Host], host: usize) {
        self.values_made += 1;
        let value = format!("{}@example.com", self.values_made);
        self.ask(hosts, host, "POST settings", json!([SETTING, value]), Some(Access::Write(value)));
    }

    pub fn read(&mut self, hosts: &[Host], host: usize) {
        self.ask(hosts, host, "GET settings", Value::Null, Some(Access::Read(None)));
    }

    fn ask(
        &mut self,
        hosts: &[Host],
        host: usize,
        route: &str,
        body: Value,
        access: Option<Access>,
    ) {
        // The search for an order grows steeply with how many overlap.
        let is_alike = |it: &Request| it.host == host && it.route == route;
        if access.is_some() && self.waiting.iter().any(is_alike) {
            return;
        }
        let body = if body.is_null() { Vec::new() } else { body.to_string().into() };
        let Some(reply) = hosts[host].request(route, body) else { return };
        let now = clock::now();
        let limit = match route {
            _ if is_run(route) || route.ends_with("/move") => CALLER_ANSWER_WITHIN,
            _ if route.ends_with("/failover") => FAILOVER_ANSWER_WITHIN,
            _ => ANSWER_WITHIN,
        };
        self.waiting.push(Request {
            host,
            route: route.into(),
            began: now,
            waited: 0,
            limit,
            last_seen: now,
            access,
            reply,
        });
    }

    pub fn is_quiet(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn collect_replies(&mut self, hosts: &[Host]) {
        let now = clock::now();
        for mut request in std::mem::take(&mut self.waiting) {
            match request.reply.try_recv() {
                Err(TryRecvError::Empty) => {
                    let host = &hosts[request.host];
                    let passed = now - std::mem::replace(&mut request.last_seen, now);
                    request.waited +=
                        if host.is_frozen || host.disk_stalls_until > now { 0 } else { passed };
                    request.allow_for_distance(host);
                    assert!(
                        request.waited <= request.limit,
                        "{} took too long on {}",
                        request.route,
                        host.name
                    );
                    self.waiting.push(request);
                }
                reply => self.record(request, reply.ok()),
            }
        }
    }

    /// With no reply, the daemon has died.
    fn record(
        &mut self,
        Request { host, route, began, access, .. }: Request,
        reply: Option<Reply>,
    ) {
        let status = reply.as_ref().map_or(StatusCode::GATEWAY_TIMEOUT, |it| it.status);
        // That is how `run` says that the task's node did not start it.
        let is_expected = status != StatusCode::INTERNAL_SERVER_ERROR || is_run(&route);
        assert!(is_expected, "{route}: {reply:?}");
        let (op, return_time) = match (access, reply) {
            (None, reply) => {
                let error = reply.as_ref().and_then(|it| it.body["error"].as_str());
                return tracing::info!(
                    "{route}, through host {host}: {status} {}",
                    error.unwrap_or("")
                );
            }
            (Some(write @ Access::Write(_)), _) => match status {
                StatusCode::OK => (write, clock::now() as i64),
                // It may take effect at any later time.
                StatusCode::GATEWAY_TIMEOUT => (write, i64::MAX),
                _ => return,
            },
            (Some(Access::Read(_)), Some(reply)) if !reply.is_stale => {
                assert_eq!(status, StatusCode::OK, "a read got no answer: {reply:?}");
                (Access::Read(reply.body[SETTING].as_str().map(String::from)), clock::now() as i64)
            }
            (Some(Access::Read(_)), _) => return,
        };
        tracing::debug!("{op:?}, since {began}, through host {host}: {status}");
        // It is sent after the tick of `began`, in which others may have returned.
        let (client_id, call_time) = (None, began as i64 + 1);
        self.operations.push(Operation { client_id, call_time, return_time, op, metadata: None });
    }

    pub fn check(&mut self) {
        let mut seen = BTreeMap::new();
        for operation in self.operations.iter().rev() {
            if let Access::Read(Some(value)) = &operation.op {
                seen.insert(value.clone(), operation.return_time);
            }
        }
        // A write that never returned was done by the time that it was first read. If it was never
        // read, it can be left out.
        self.operations.retain_mut(|it| match (&it.op, it.return_time) {
            (Access::Write(value), i64::MAX) => {
                seen.get(value).map(|at| it.return_time = *at).is_some()
            }
            _ => true,
        });
        assert!(!seen.is_empty(), "nothing that was written was ever read");
        assert!(
            porcupine_rs::check_operations(&self.operations),
            "the history is not linearizable"
        );
    }
}
