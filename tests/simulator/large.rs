//! Meshes that are large enough to spare heartbeats and connections.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{Ipv4Addr, SocketAddr},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::FutureExt;
use libp2p_identity::Keypair;
use mesh_core::{
    catalog::{Catalog, Command, NodeCommand},
    codec::FORMAT,
    ids::{Digest, MeshId},
    model::{Profile, Resources},
};
use mesh_wire::peer::{Append, Roster};
use openraft::{ChangeMembers, EmptyNode, raft::AppendEntriesResponse};
use tokio::{
    sync::{oneshot, watch},
    time::sleep,
};

use super::{
    clock, disk::Disk, host::PORT, network::Network, process::Process, seeds, world::World,
};
use crate::{
    catalog::{self, Replica},
    net::{self, Net, Network as _},
};

#[test]
#[ignore = "slow"]
fn a_large_mesh_loses_its_dead_nodes_in_time_and_no_other() {
    seeds::run("large::a_large_mesh_loses_its_dead_nodes_in_time_and_no_other", vec![0], |seed| {
        let mut world = World::new(seed);
        world.form(40, "2s");
        world.until("every node hears every other", 20_000, |world| {
            world.hosts.iter().all(|it| it.handles().unwrap().admission.live_nodes().len() == 40)
        });
        let entries = world.hosts[0].replica().unwrap().last_log_index().unwrap();
        assert!(entries < 60, "the joins took {entries} entries of the log");
        world.run_for(3000);
        let voters = world.hosts[0].replica().unwrap().voters();
        let learners =
            world.hosts.iter_mut().filter(|it| !voters.contains(&it.handles().unwrap().net.me));
        let dead = BTreeSet::from_iter(learners.take(3).map(|host| {
            host.lose_power();
            host.name.clone()
        }));
        let lost = |world: &World| {
            let catalog = world.catalog();
            let ever_lost =
                catalog.nodes.values().filter(|it| it.is_lost() || it.flaps.returns > 0);
            BTreeSet::from_iter(ever_lost.map(|it| it.name().to_owned()))
        };
        world.until("the dead are lost", 3500, |it| lost(it) == dead);
        world.run_for(3000);
        assert_eq!(lost(&world), dead);
        println!("{}{:016x}", seeds::DIGEST, world.network.digest());
    });
}

/// `NODES=5000` is best run with `--release`.
#[test]
#[ignore = "slow"]
fn the_leaders_messages_do_not_grow_with_the_mesh() {
    let size = std::env::var("NODES").map_or(600, |it| it.parse().unwrap());
    seeds::run("large::the_leaders_messages_do_not_grow_with_the_mesh", vec![size], |size| {
        let [tenth, whole] = [size as u32 / 10, size as u32].map(heartbeats_a_second);
        println!("heartbeats a second: {whole} with {size} nodes, {tenth} with a tenth of them");
        assert!(tenth > 0 && whole <= tenth * 2);
        println!("{}", seeds::DIGEST);
    });
}

/// The leader's replica is real. The other nodes accept every append, and gossip vouches for them.
fn heartbeats_a_second(size: u32) -> u64 {
    const SECONDS: u64 = 5;
    let (network, (counted, mut count)) =
        (Network::new(fastrand::Rng::with_seed(0)), oneshot::channel());
    let nodes = Vec::from_iter(
        (1..=size)
            .map(|number| (Keypair::generate_ed25519(), Ipv4Addr::from(0x7f00_0000 + number))),
    );
    let interfaces = Vec::from_iter(nodes.iter().map(|(_, ip)| network.interface((*ip).into())));
    let process = Process::start(async move {
        let mut profiles = nodes.iter().map(|(key, ip)| profile(key, (*ip, PORT).into()));
        let mut catalog =
            Catalog::found(MeshId(1), "token", profiles.next().unwrap(), Default::default());
        let leader = *catalog.nodes.keys().next().unwrap();
        let roster = Roster::of(&catalog);
        for profile in profiles {
            let command = Command::Node(
                profile.id(),
                NodeCommand::Admit { profile, token: Digest::of(b"token") },
            );
            catalog.apply(&catalog::proposal(command)).unwrap();
        }
        let (appends, mut nets) = (Arc::new(AtomicU64::new(0)), Vec::new());
        for ((key, ip), interface) in nodes.iter().zip(interfaces) {
            let (listener, appends) =
                (interface.listen(key, (*ip, PORT).into()).unwrap(), appends.clone());
            let net = Net::new(
                Arc::new(interface),
                key,
                listener.address,
                tokio::runtime::Handle::current(),
            )
            .unwrap();
            net.learn(roster.clone());
            let accept = move |_, _| {
                appends.fetch_add(1, Ordering::Relaxed);
                async { Some(net::reply::<Append>(Ok(AppendEntriesResponse::Success))) }.boxed()
            };
            net.serve(listener, Box::new(accept), Box::new(|_| unreachable!()));
            nets.push(net);
        }
        let store = Disk::new().open().unwrap();
        catalog::found(&store, &catalog, leader).await.unwrap();
        let others = BTreeMap::from_iter(
            catalog.nodes.keys().filter(|it| **it != leader).map(|it| (*it, EmptyNode {})),
        );
        let alive = watch::channel(others.keys().copied().collect());
        let replica =
            Replica::start(store, nets.remove(0), alive.1, Duration::from_secs(5)).await.unwrap();
        replica.raft.change_membership(ChangeMembers::AddNodes(others), true).await.unwrap();
        sleep(Duration::from_secs(3)).await;
        appends.store(0, Ordering::Relaxed);
        sleep(Duration::from_secs(SECONDS)).await;
        assert_eq!(replica.heard.lock().len() + 1, size as usize);
        counted.send(appends.load(Ordering::Relaxed) / SECONDS).unwrap();
    });
    loop {
        clock::advance(10);
        network.deliver();
        process.run();
        process.run_blocking_work();
        if let Ok(count) = count.try_recv() {
            return count;
        }
    }
}

fn profile(key: &Keypair, address: SocketAddr) -> Profile {
    Profile {
        key: key.public().to_peer_id().to_bytes(),
        name: format!("n{}", address.ip()).replace('.', "-"),
        address,
        generation: 1,
        version: "simulated".into(),
        max_format: FORMAT,
        os: "linux".into(),
        arch: "x86_64".into(),
        has_engine: false,
        underlay: None,
        capacity: Resources::default(),
        labels: BTreeMap::new(),
        failure_timeout: Duration::from_secs(5),
    }
}
