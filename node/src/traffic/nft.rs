//! Building nftables rules in `nft`'s JSON, applying them, and watching for changes.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::FutureExt;
use rtnetlink::sys::{AsyncSocket, AsyncSocketExt, TokioSocket, protocols::NETLINK_NETFILTER};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::{io::AsyncWriteExt, process::Command};

/// From the kernel's nfnetlink.h.
const NFNLGRP_NFTABLES: u32 = 7;

/// Matches followed by a verdict.
pub type Rule = Vec<Value>;

#[derive(PartialEq)]
pub struct Table {
    family: &'static str,
    name: String,
    pub commands: Vec<Value>,
}

impl Table {
    pub fn new(family: &'static str, name: &str) -> Self {
        let commands = vec![json!({"add": {"table": {"family": family, "name": name}}})];
        Self { family, name: name.into(), commands }
    }

    /// Adds a base chain of `kind` (`filter` or `nat`), named after its hook.
    pub fn hook(
        &mut self,
        kind: &str,
        hook: &str,
        priority: i32,
        rules: impl IntoIterator<Item = Rule>,
    ) {
        self.commands.push(json!({"add": {"chain": {
            "family": self.family, "table": self.name, "name": hook,
            "type": kind, "hook": hook, "prio": priority,
        }}}));
        self.add_rules(hook, rules);
    }

    /// Adds a chain that rules can jump to.
    pub fn chain(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        let chain = json!({"family": self.family, "table": self.name, "name": name});
        self.commands.push(json!({"add": {"chain": chain}}));
        self.add_rules(name, rules);
    }

    /// Replaces the rules of a chain that exists.
    pub fn refill(family: &'static str, table: &str, chain: &str, rules: Vec<Rule>) -> Vec<Value> {
        let flush = json!({"flush": {"chain": {"family": family, "table": table, "name": chain}}});
        let mut table = Self { family, name: table.into(), commands: vec![flush] };
        table.add_rules(chain, rules);
        table.commands
    }

    fn add_rules(&mut self, name: &str, rules: impl IntoIterator<Item = Rule>) {
        for rule in rules {
            let rule =
                json!({"family": self.family, "table": self.name, "chain": name, "expr": rule});
            self.commands.push(json!({"add": {"rule": rule}}));
        }
    }

    /// The script that replaces any table of this name with this one.
    pub fn script(&self) -> String {
        script([&delete(self.family, &self.name)[..], &self.commands[..]].concat())
    }

    pub async fn replace(&self) -> Result<()> {
        run(self.script()).await
    }

    /// Whether the kernel has the table, active and with as many rules. `nft` rewords the rules.
    pub async fn is_in_kernel(&self) -> bool {
        let Some(listed) = list(self.family, &self.name).await else { return false };
        let wanted = self.commands.iter().filter(|it| it["add"]["rule"].is_object());
        listed.iter().filter(|it| it["rule"].is_object()).count() == wanted.count()
            && listed.iter().all(|it| it["table"]["flags"].is_null())
    }
}

pub fn field(protocol: &str, name: &str) -> Value {
    json!({"payload": {"protocol": protocol, "field": name}})
}

pub fn meta(key: &str) -> Value {
    json!({"meta": {"key": key}})
}

pub fn is(left: Value, right: impl Serialize) -> Value {
    json!({"match": {"op": "==", "left": left, "right": right}})
}

pub fn is_not(left: Value, right: impl Serialize) -> Value {
    json!({"match": {"op": "!=", "left": left, "right": right}})
}

pub fn has(key: &str, flags: &[&str]) -> Value {
    json!({"match": {"op": "in", "left": {"ct": {"key": key}}, "right": flags}})
}

pub fn any_of(items: impl Serialize) -> Value {
    json!({"set": items})
}

pub fn then(verdict: &str) -> Value {
    json!({verdict: null})
}

pub fn jump(chain: &str) -> Value {
    json!({"jump": {"target": chain}})
}

/// Whether the packet's `saddr` or `daddr` is one of this host's.
pub fn is_local(address: &str) -> Value {
    is(json!({"fib": {"result": "type", "flags": [address]}}), "local")
}

/// Adds the table first, because deleting a missing one fails.
pub fn delete(family: &str, name: &str) -> [Value; 2] {
    ["add", "delete"].map(|verb| json!({verb: {"table": {"family": family, "name": name}}}))
}

/// Does nothing on a host without the table, or without `nft`.
pub async fn remove(family: &str, name: &str) -> Result<()> {
    if exists(family, name).await { apply(delete(family, name).into()).await } else { Ok(()) }
}

pub async fn exists(family: &str, name: &str) -> bool {
    list(family, name).await.is_some()
}

/// The destination ports that the rules of a kernel table match.
pub async fn destination_ports(family: &str, name: &str) -> Vec<u16> {
    let listed = list(family, name).await.unwrap_or_default();
    let rules = listed.iter().filter_map(|it| it["rule"]["expr"].as_array());
    let matches = rules.flatten().map(|it| &it["match"]);
    let operands =
        matches.filter(|it| it["left"]["payload"]["field"] == "dport").map(|it| &it["right"]);
    // `nft` lists a set of one as its element, and may join neighbours into a range.
    let elements = operands
        .flat_map(|it| it["set"].as_array().map_or(std::slice::from_ref(it), Vec::as_slice));
    let port = |it: &Value| u16::try_from(it.as_u64()?).ok();
    let range = |it: &Value| {
        Some(port(it).or(port(&it["range"][0]))?..=port(it).or(port(&it["range"][1]))?)
    };
    elements.filter_map(range).flatten().collect()
}

async fn list(family: &str, name: &str) -> Option<Vec<Value>> {
    let mut nft = Command::new("nft");
    let listed = nft.args(["--json", "list", "table", family, name]).output().await.ok()?;
    let mut listed: Value =
        serde_json::from_slice(&listed.stdout).ok().filter(|_| listed.status.success())?;
    serde_json::from_value(listed.get_mut("nftables")?.take()).ok()
}

fn script(commands: Vec<Value>) -> String {
    json!({"nftables": commands}).to_string()
}

/// Applies `commands` in one transaction, so that no packet sees half of them.
pub async fn apply(commands: Vec<Value>) -> Result<()> {
    run(script(commands)).await
}

async fn run(script: String) -> Result<()> {
    let mut nft = Command::new("nft");
    nft.args(["--json", "--file", "-"]).stdin(Stdio::piped()).stdout(Stdio::null());
    let mut nft =
        nft.stderr(Stdio::piped()).spawn().context("cannot run nft; is nftables installed?")?;
    let mut input = nft.stdin.take().context("nft has no input")?;
    // If nft stops reading, its exit status and error output say why.
    let feed = async move { input.write_all(script.as_bytes()).await };
    let finished = tokio::join!(feed, nft.wait_with_output()).1?;
    ensure!(finished.status.success(), "nft: {}", String::from_utf8_lossy(&finished.stderr).trim());
    Ok(())
}

/// Watches for changes to one table, including this daemon's own.
pub struct Watcher {
    /// `None` on a kernel without nftables.
    socket: Option<TokioSocket>,
    /// The table's name, NUL-terminated as the kernel writes it.
    name: Vec<u8>,
}

impl Watcher {
    pub fn new(table: &str) -> Self {
        let subscribe = || {
            let mut socket = TokioSocket::new(NETLINK_NETFILTER)?;
            socket.socket_mut().bind_auto()?;
            socket.socket_mut().add_membership(NFNLGRP_NFTABLES)?;
            std::io::Result::Ok(socket)
        };
        Self { socket: subscribe().ok(), name: format!("{table}\0").into_bytes() }
    }

    /// Every notice of a change names its table, so none needs to be parsed.
    pub async fn changed(&self) {
        let Some(socket) = &self.socket else { return std::future::pending().await };
        loop {
            match socket.recv_from_full().await {
                Ok((notices, _)) if notices.windows(self.name.len()).any(|it| it == self.name) => {
                    // The caller reads the table next, so the queued notices add nothing.
                    while let Some(Ok(_)) = socket.recv_from_full().now_or_never() {}
                    return;
                }
                Ok(_) => {}
                // Notices were lost. The pause keeps a lasting error from causing a busy loop.
                Err(_) => return tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}
