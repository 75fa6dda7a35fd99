//! What a member asks its peers before it rejoins. Its data directory may be an old copy, or a
//! clone of a running node, and every address may have changed.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Result;
use futures::{FutureExt, StreamExt, stream::FuturesUnordered};
use mesh_wire::peer::{Refusal, Survey, Surveyed};
use rand::seq::SliceRandom;
use tokio::time::{Instant, timeout_at};

use crate::net::Net;

const PEERS_ASKED: usize = 8;
/// How long to wait after the first answer, so that a node that is down barely delays a restart.
const STRAGGLER_TIMEOUT: Duration = Duration::from_millis(300);

#[derive(Default)]
pub struct Findings {
    /// This node's address in the newest roster.
    pub recorded_at: Option<SocketAddr>,
    pub longest_log: Option<u64>,
    /// A `--join` node belongs to a mesh that was recovered from this one.
    pub is_superseded: bool,
}

pub async fn survey(net: &Arc<Net>, seeds: &[String], limit: Duration) -> Findings {
    let mut peers = net.peers();
    peers.shuffle(&mut rand::rng());
    // Every node may be asking, and new connections would add to the load on a struggling leader.
    if let Some((_any, others)) = peers.split_first_mut() {
        others.sort_by_cached_key(|it| !net.is_connected::<Survey>(*it));
    }
    let peers = peers
        .into_iter()
        .take(PEERS_ASKED)
        .map(|peer| net.call(peer, Survey {}, limit).map(|it| (it, false)).boxed());
    let seeds = seeds.iter().map(|seed| survey_seed(net, seed).map(|it| (it, true)).boxed());
    let mut answers: FuturesUnordered<_> = peers.chain(seeds).collect();
    let (mut deadline, mut findings) = (Instant::now() + limit, Findings::default());
    while let Ok(Some((answer, is_seed))) = timeout_at(deadline, answers.next()).await {
        match answer {
            Ok(Surveyed { roster, last_log_index }) => {
                findings.longest_log = findings.longest_log.max(last_log_index);
                net.learn(roster);
                deadline = deadline.min(Instant::now() + STRAGGLER_TIMEOUT);
            }
            Err(error) => {
                findings.is_superseded |=
                    is_seed && error.downcast_ref() == Some(&Refusal::Recovered);
            }
        }
    }
    Findings { recorded_at: net.roster().members.get(&net.me).map(|it| it.address), ..findings }
}

/// If the seed is a member, both nodes learn each other's address from this.
pub async fn survey_seed(net: &Net, seed: &str) -> Result<Surveyed> {
    let (link, address) = net.dial_seed(seed).await?;
    net.hint(&link.key, address);
    let surveyed = net.call_over(&link, Survey {}).await?;
    anyhow::ensure!(net.is_member(&link.key), "the node is not a member of this mesh");
    Ok(surveyed)
}
