//! Refusing to run beside meshnode 0.1. A live mesh upgrades one version at a time.
//!
//! The catalog alone cannot tell which members run 0.1: a node records its version when it
//! registers, so nodes that were stopped and upgraded together are all still recorded as 0.1.
//! Instead we send a request that 0.1 cannot decode.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use anyhow::Result;
use futures::future::join_all;
use mesh_core::{
    codec::OLDEST_PEER_FORMAT,
    model::{Node, Profile},
    text,
};
use mesh_wire::peer::{Echo, Refusal};

use crate::{
    catalog::Replica,
    net::{Link, Net},
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// Holds the names of the nodes that run 0.1.
#[derive(Debug, thiserror::Error)]
#[error(
    "meshnode 0.1 is running on {0}, and cannot share a mesh with meshnode {version}; upgrade \
     every node to 0.2 first",
    version = env!("CARGO_PKG_VERSION")
)]
pub struct TooOld(String);

/// For a profile that its node has just sent, and that is therefore current.
pub fn check_profile(profile: &Profile) -> Result<(), TooOld> {
    let is_supported = profile.format() >= OLDEST_PEER_FORMAT;
    is_supported.then_some(()).ok_or_else(|| TooOld(format!("node {}", profile.name)))
}

/// Works before joining too, because a node decodes a request before it checks the sender.
pub async fn check_seed(net: &Net, link: &Link, seed: &str) -> Result<(), TooOld> {
    let reply = net.call_over(link, Echo { padding: Default::default() }).await;
    if is_unreadable(reply) { Err(TooOld(format!("the node at {seed}"))) } else { Ok(()) }
}

/// Asks the members that are recorded as 0.1. One that does not answer in time passes.
pub async fn check_members(
    net: &Arc<Net>,
    nodes: &[Arc<Node>],
    limit: Duration,
) -> Result<(), TooOld> {
    let mut probes = Vec::new();
    for node in nodes.iter().filter(|it| it.id != net.me && check_profile(&it.profile).is_err()) {
        probes.push(async move {
            let reply = net.call(node.id, Echo { padding: Default::default() }, limit).await;
            is_unreadable(reply).then(|| format!("node {}", node.name()))
        });
    }
    let old = BTreeSet::from_iter(join_all(probes).await.into_iter().flatten());
    if old.is_empty() { Ok(()) } else { Err(TooOld(text::list(old))) }
}

/// Logs an error for a 0.1 member that the checks at startup could not see, such as one that was
/// down then. Exiting would let one stale host take down every other daemon.
pub async fn report_old_members(replica: Arc<Replica>, net: Arc<Net>) {
    let (mut catalogs, mut checked) = (replica.subscribe(), BTreeSet::new());
    loop {
        let nodes = catalogs.borrow_and_update().catalog.nodes.clone();
        let started = nodes.values().filter(|it| {
            check_profile(&it.profile).is_err() && checked.insert((it.id, it.profile.generation))
        });
        let started = Vec::from_iter(started.cloned());
        if let Err(error) = check_members(&net, &started, PROBE_TIMEOUT).await {
            tracing::error!("{error}");
        }
        if catalogs.wait_for(|it| !it.catalog.nodes.ptr_eq(&nodes)).await.is_err() {
            return;
        }
    }
}

fn is_unreadable<T>(reply: Result<T>) -> bool {
    reply.is_err_and(|error| matches!(error.downcast_ref(), Some(Refusal::Unreadable(_))))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use libp2p_identity::Keypair;
    use mesh_core::{catalog::Catalog, codec, ids::MeshId, time::Timestamp};
    use mesh_wire::peer::{Echoed, Member, Roster};
    use tokio::runtime::Handle;

    use super::*;
    use crate::net::{Network, Tcp, reply};

    /// A node on loopback that gives one answer to every call.
    fn node(answer: Vec<u8>) -> Arc<Net> {
        let key = Keypair::generate_ed25519();
        let listener = Tcp.listen(&key, ([127, 0, 0, 1], 0).into()).unwrap();
        let net = Net::new(Arc::new(Tcp), &key, listener.address, Handle::current()).unwrap();
        let answer = move |_, _| std::future::ready(Some(answer.clone())).boxed();
        net.serve(listener, Box::new(answer), Box::new(|_| unreachable!()));
        net
    }

    /// This node, an upgraded member, and one that answers as 0.1 does.
    fn mesh() -> [Arc<Net>; 3] {
        let echo = reply::<Echo>(Echoed { at: Timestamp(0), gateway: None });
        let refusal = codec::encode(&Err::<(), _>(Refusal::Unreadable("format 2".into())));
        let nodes = [echo.clone(), echo, refusal].map(node);
        let member = |it: &Arc<Net>| (it.me, Member { key: it.key.to_vec(), address: it.address });
        let roster = Roster { members: nodes.iter().map(member).collect(), ..Roster::default() };
        nodes.iter().for_each(|it| it.learn(roster.clone()));
        nodes
    }

    fn profile(net: &Net, name: &str, version: &str) -> Profile {
        Profile {
            key: net.key.to_vec(),
            name: name.into(),
            address: net.address,
            generation: 1,
            version: version.into(),
            max_format: 1,
            os: "linux".into(),
            arch: "x86_64".into(),
            capacity: Default::default(),
            has_engine: false,
            underlay: None,
            labels: Default::default(),
            failure_timeout: PROBE_TIMEOUT,
        }
    }

    fn assert_names(result: Result<(), TooOld>, who: &str) {
        let message = result.unwrap_err().to_string();
        assert!(message.starts_with(&format!("meshnode 0.1 is running on {who},")), "{message}");
        assert!(message.ends_with("upgrade every node to 0.2 first"), "{message}");
    }

    #[tokio::test]
    async fn a_node_of_0_1_cannot_join_and_one_of_0_2_can() {
        let net = node(Vec::new());
        assert_names(check_profile(&profile(&net, "old", "0.1.0")), "node old");
        check_profile(&profile(&net, "newer", "0.2.0+format.2")).unwrap();
    }

    #[tokio::test]
    async fn joining_through_a_node_of_0_1_is_refused() {
        let [me, upgraded, old] = mesh();
        let link = me.dial(old.address).await.unwrap();
        assert_names(check_seed(&me, &link, "old:7421").await, "the node at old:7421");
        let stranger = node(Vec::new());
        let link = stranger.dial(upgraded.address).await.unwrap();
        check_seed(&stranger, &link, "upgraded:7421").await.unwrap();
    }

    #[tokio::test]
    async fn a_start_is_refused_only_for_members_that_still_run_0_1() {
        let [me, upgraded, old] = mesh();
        let stopped = node(Vec::new());
        let recorded = [(&me, "me"), (&upgraded, "upgraded"), (&stopped, "stopped"), (&old, "old")];
        let recorded = recorded.map(|(net, name)| {
            let catalog = Catalog::found(MeshId(1), "", profile(net, name, "0.1.0"), Timestamp(0));
            catalog.nodes[&net.me].clone()
        });
        check_members(&me, &recorded[..3], PROBE_TIMEOUT).await.unwrap();
        assert_names(check_members(&me, &recorded, PROBE_TIMEOUT * 10).await, "node old");
    }
}
