//! `node upgrade` and `node reboot`: one node at a time, each after the last has recovered.
//!
//! Neither keeps any state. Each step starts from what the mesh says, so a command that was
//! interrupted can be repeated.

pub mod reboot;
mod recovery;
pub mod upgrade;

use std::time::Duration;

use anyhow::Result;
use mesh_api::{
    CallerView, FailureKind, HostStatus, NodeView,
    client::{self, Client, Method},
};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep, timeout};

use crate::{
    exit::{Exit, invalid},
    once, output,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// Longer than a remote connection takes to give up on a silent node, and try the next.
const POLL_TIMEOUT: Duration = Duration::from_secs(75);

fn interrupted(node: &NodeView, action: &str) -> Exit {
    output::note(format_args!(
        "interrupted; if the {action} of {} has begun, it goes on. No further node was changed",
        node.name
    ));
    Exit::Interrupted
}

/// The nodes of `names` in that order, or all if there are none. This host's node comes last, as
/// its reboot ends the command.
async fn choose(client: &Client, names: &[String]) -> Result<Vec<NodeView>> {
    let mut nodes = client.nodes().await?;
    if !names.is_empty() {
        let mut named: Vec<NodeView> = Vec::new();
        for name in names {
            let mut matches =
                nodes.iter().filter(|it| it.name == *name || it.id.to_string() == *name);
            let node = matches.clone().find(|it| it.state != "lost").or_else(|| matches.next());
            let node = node.ok_or_else(|| {
                invalid(format!("there is no node `{name}`; see `meshnode nodes`"))
            })?;
            named.extend(named.iter().all(|it| it.id != node.id).then(|| node.clone()));
        }
        nodes = named;
    }
    let caller: CallerView = client.get("caller").await?;
    let own = caller.actor.rsplit_once('@').map(|(_, node)| node);
    nodes.sort_by_key(|it| Some(&*it.name) == own);
    Ok(nodes)
}

async fn status(client: &Client, node: &NodeView) -> Result<HostStatus> {
    let host: HostStatus = client.get(&format!("hosts/{}", node.id)).await?;
    match &host.obstacle {
        Some(why) => Err(refusal(node, why)),
        None => Ok(host),
    }
}

fn refusal(node: &NodeView, why: &str) -> anyhow::Error {
    FailureKind::Refused.because(format!("node {}: {why}", node.name)).into()
}

/// A read that may fail while a node is away. `None` also if the answer may be stale.
async fn peek<T: DeserializeOwned>(client: &Client, path: &str) -> Option<T> {
    let reading = async {
        let response = client.send(Method::GET, path, Vec::new()).await.ok()?;
        let is_current = !response.headers().contains_key(mesh_api::STALE_HEADER);
        client::json(response).await.ok().filter(|_| is_current)
    };
    timeout(POLL_TIMEOUT, reading).await.ok()?
}

/// `None` if `check` has given nothing within `limit`.
async fn poll<T>(limit: Duration, mut check: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        match check().await {
            None if Instant::now() < deadline => sleep(POLL_INTERVAL).await,
            found => return found,
        }
    }
}

/// Tells the node to go ahead. Returns false if it did not answer, as when it went down first.
async fn order(
    client: &Client,
    node: &NodeView,
    action: &str,
    body: &impl serde::Serialize,
) -> Result<bool> {
    match client.change(&format!("hosts/{}/{action}", node.id), body).await {
        Err(error) if once::is_unknown(&error) => Ok(false),
        answered => answered.map(|_| true),
    }
}
