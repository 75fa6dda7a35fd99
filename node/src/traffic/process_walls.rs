//! Keeping this host's containers from other projects' processes, on any host. The filter is at the
//! source, because the destination sees only this host's address.

use mesh_core::{model::BRIDGE, routes::ProcessWall};
use tokio::time::sleep;

use super::{
    REPAIR_PAUSE, RETRY_PAUSE,
    failure::LastError,
    nft::{self, Table, Watcher, any_of, field, has, is, is_local, is_not, meta, then},
};

const TABLE: &str = "meshnode-processes";

#[derive(Default)]
pub(super) struct ProcessWalls {
    /// `None` while the kernel's state is unknown.
    in_kernel: Option<Vec<ProcessWall>>,
    /// Set while there are walls.
    watcher: Option<Watcher>,
    is_disturbed: bool,
    failure: LastError,
}

impl ProcessWalls {
    pub async fn follow(&mut self, walls: Vec<ProcessWall>) {
        let is_current = self.in_kernel.as_ref() == Some(&walls);
        if !std::mem::take(&mut self.is_disturbed) && is_current {
            return;
        }
        let result = if walls.is_empty() {
            self.watcher = None;
            nft::remove("inet", TABLE).await
        } else {
            self.watcher.get_or_insert_with(|| Watcher::new(TABLE));
            let table = rules(&walls);
            if is_current && table.is_in_kernel().await { Ok(()) } else { table.replace().await }
        };
        self.in_kernel = result.is_ok().then_some(walls);
        if let Some(why) = self.failure.replace(result.err()) {
            tracing::error!("cannot keep containers from other projects' processes: {why}");
        }
    }

    /// Returns when the kernel's rules may need repair. Safe to cancel.
    pub async fn until_disturbed(&mut self) {
        match &self.watcher {
            _ if self.failure.0.is_some() => sleep(RETRY_PAUSE).await,
            Some(watcher) => {
                watcher.changed().await;
                self.is_disturbed = true;
                // Avoids a busy loop if another program keeps removing the rules.
                sleep(REPAIR_PAUSE).await;
            }
            None => std::future::pending().await,
        }
    }
}

fn rules(walls: &[ProcessWall]) -> Table {
    let to = |address| is(field("ip", "daddr"), address);
    let mut rules = vec![
        vec![is_not(meta("iifname"), BRIDGE), then("accept")],
        // A process may itself have called the container, from its port.
        vec![has("state", &["established"]), then("accept")],
    ];
    for ProcessWall { address, ports, admitted } in walls {
        let sockets = ports.iter().flat_map(|(host, ports)| {
            ["tcp", "udp"].map(|protocol| {
                let host = host.map_or_else(|| is_local("daddr"), to);
                vec![is(field(protocol, "dport"), any_of(ports)), host]
            })
        });
        for mut rule in address.map(|it| vec![to(it)]).into_iter().chain(sockets) {
            let is_stranger = || is_not(field("ip", "saddr"), any_of(admitted));
            rule.extend((!admitted.is_empty()).then(is_stranger));
            rule.push(then("drop"));
            rules.push(rule);
        }
    }
    let mut table = Table::new("inet", TABLE);
    // Before a service's address is translated into a task's.
    table.hook("filter", "prerouting", -139, rules);
    table
}
