//! Waiting for a task to finish its connections.
//!
//! This asks the kernel, because connections between containers pass through no proxy.

use std::{
    collections::BTreeSet,
    fs::File,
    io::{BufRead, BufReader},
    time::Duration,
};

use mesh_core::model::{Endpoint, Template};

const POLL_INTERVAL: Duration = Duration::from_millis(25);
const LISTENING: &str = "0A";
/// Established, being accepted, closed with data yet to send, or closed by the client alone.
const IN_USE: [&str; 4] = ["01", "03", "04", "08"];

/// Which of the sockets that the process `pid` can see are the task's.
#[derive(Clone)]
pub enum Scope {
    /// The task has its own network namespace.
    All,
    Ports(BTreeSet<u16>),
}

impl Scope {
    pub fn of(template: &Template, endpoint: &Endpoint) -> Self {
        match template.is_networked() {
            true => Self::All,
            false if endpoint.ports.is_empty() => {
                Self::Ports(template.networking.targets().chain(endpoint.main_port).collect())
            }
            false => Self::Ports(endpoint.ports.values().copied().collect()),
        }
    }
}

/// An inbound connection to the task.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Connection {
    /// The task's port.
    pub port: u16,
    client: String,
}

/// The open connections. Empty if the process is gone.
pub async fn connections(pid: u32, scope: &Scope) -> BTreeSet<Connection> {
    let scope = scope.clone();
    let look = move || {
        let tables = ["tcp", "tcp6"].map(|it| File::open(format!("/proc/{pid}/net/{it}")));
        let rows = |table| BufReader::new(table).lines().map_while(Result::ok);
        in_table(tables.into_iter().flatten().flat_map(rows), &scope)
    };
    tokio::task::spawn_blocking(look).await.unwrap_or_default()
}

/// Waits until the task has no connection that `counts`.
pub async fn until_idle(pid: u32, scope: &Scope, counts: impl Fn(&Connection) -> bool) {
    while connections(pid, scope).await.iter().any(&counts) {
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// Reads row by row, because a busy host's table is megabytes of closed connections.
fn in_table(table: impl Iterator<Item = String>, scope: &Scope) -> BTreeSet<Connection> {
    let (mut listening, mut found) = (BTreeSet::new(), BTreeSet::new());
    for row in table {
        let Some((port, client, state, is_internal)) = socket(&row) else { continue };
        let may_be_its_own = match scope {
            Scope::Ports(ports) => ports.contains(&port),
            Scope::All => !is_internal,
        };
        if state == LISTENING {
            listening.insert(port);
        } else if may_be_its_own && IN_USE.contains(&state) {
            found.insert(Connection { port, client: client.into() });
        }
    }
    found.retain(|it| matches!(scope, Scope::Ports(_)) || listening.contains(&it.port));
    found
}

/// Parses the local port, the remote end, the state, and whether both ends share an address.
fn socket(row: &str) -> Option<(u16, &str, &str, bool)> {
    let mut columns = row.split_whitespace().skip(1);
    let ((local, port), client) = (columns.next()?.split_once(':')?, columns.next()?);
    let is_internal = client.split_once(':')?.0 == local;
    Some((u16::from_str_radix(port, 16).ok()?, client, columns.next()?, is_internal))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_busy(table: impl Iterator<Item = String>, scope: &Scope) -> bool {
        !in_table(table, scope).is_empty()
    }

    #[test]
    fn only_connections_that_others_made_to_the_task_keep_it_busy() {
        let listener = "0: 00000000:0050 00000000:0000 0A";
        let busy = |socket: &str| {
            is_busy([listener.into(), format!("1: {socket}")].into_iter(), &Scope::All)
        };
        assert!(busy("0204D20A:0050 0100D20A:C001 01"));
        assert!(!busy("0204D20A:0050 0100D20A:C001 06"), "it has been closed");
        assert!(!busy("0204D20A:C001 0304D20A:1538 01"), "it is the task's own, to a database");
        assert!(!busy("0100007F:0050 0100007F:C001 01"), "it is within the container");
    }

    #[test]
    fn a_long_table_is_read_to_its_end_in_little_memory() {
        let closed = (0..50_000).map(|it| format!("{it}: 0100007F:{it:04X} 0100007F:C001 06"));
        let table = closed.chain(["0: 0100007F:0050 0100007F:C001 01".into()]);
        let used =
            allocation_counter::measure(|| assert!(is_busy(table, &Scope::Ports([80].into()))));
        assert!(used.bytes_max < 4096, "{used:?}");
    }
}
