//! Answering other nodes.

use std::{fmt::Display, sync::Arc};

use futures::FutureExt;
use mesh_core::ids::NodeId;

use mesh_restic::Repository;
use mesh_wire::{
    backup::TargetTest,
    log::{Filter, LogId},
    peer::{self, Lane, Request, Surveyed},
};
use tokio::runtime::Handle;

use super::{Daemon, logs};
use crate::{
    agent::{inventory, one_off, volumes},
    api::Handles,
    backup,
    catalog::consistency,
    images,
    membership::join,
    net::{Handler, reply},
};

/// Gossip and Raft are answered on the thread where they arrive. Everything else goes to the
/// calling thread's runtime, so that the actors' load cannot starve those two.
pub(super) fn handler(daemon: Arc<Daemon>) -> Handler {
    let actors = Handle::current();
    Box::new(move |key, request| {
        let is_urgent = request.lane() == Lane::Control
            || matches!(request, Request::Snapshot(_) | Request::Propose(_));
        let answer = answer(daemon.clone(), key, request);
        if is_urgent {
            answer.map(Some).boxed()
        } else {
            actors.spawn(answer).map(Result::ok).boxed()
        }
    })
}

async fn answer(daemon: Arc<Daemon>, key: Arc<[u8]>, request: Request) -> Vec<u8> {
    let Daemon { gossip, router, agent, backups, handles, .. } = &*daemon;
    let Handles { data, net, replica, policies, images, supervisors, .. } = handles;
    let Handles { host_control, monitor, .. } = handles;
    let (from, host) = (NodeId::of_key(&key), &agent.host);
    macro_rules! answers {
        ($($name:ident $call:tt => $answer:expr,)+) => {
            match request {
                $(Request::$name($call) => reply::<peer::$name>($answer),)+
            }
        };
    }
    answers! {
        Join call => join::admit(net, replica, &key, call).await,
        Gossip call => gossip.receive(call.packet.into_vec()),
        ForwardGossip call => gossip.forward(call.to, call.packet),
        Append call => replica.append(from, call.request).await,
        Vote call => replica.raft.vote(call.request).await.map_err(to_wire),
        Snapshot call => replica.install(call.request).await,
        Survey _ => Surveyed { roster: net.roster(), last_log_index: replica.last_log_index() },
        Propose call => replica.commit(call).await,
        Barrier _ => replica.confirmed().await.map(|catalog| catalog.index),
        Lease _ => replica.grant_lease(from).await,
        Deliver call => supervisors.deliver(from, call.reports),
        Collect call => agent.report_on(call.service).await,
        Inspect call => supervisors.inspect(call).await,
        InspectMany call => supervisors.inspect_many(call).await,
        ReadLog call => {
            logs::read(data, LogId::Task(call.task), call.from, Filter::default()).await
        },
        Execute call => agent.run_command(call).await.map_err(to_wire),
        ReadLoad _ => daemon.platform.load(),
        ReadIdleness call => agent.idle_for(call.service).await,
        ReadOpenRequests call => router.gateway.open_requests(call.task).await,
        ReadBlob call => policies.blobs.chunk(call.digest, call.offset).await.map(Into::into),
        HoldBlob call => match policies.blobs.claim(call.digest) {
            true => Ok(()),
            false => policies.blobs.get(call.digest, vec![from]).await.map(drop).map_err(to_wire),
        },
        TakeInventory call => inventory::take(host, call).await.map_err(to_wire),
        ResolveImage call => inventory::resolve_image(host, call).await.map_err(to_wire),
        DeleteVolume call => volumes::delete(host, call).await.map_err(to_wire),
        OpenSession call => agent.open_session(call).await.map_err(to_wire),
        OpenOneOff call => one_off::open(host, &agent.sessions, call).await.map_err(to_wire),
        WriteSession call => agent.sessions.write(call.session, call.input).await.map_err(to_wire),
        ReadSession call => agent.sessions.read(call.session).await.map_err(to_wire),
        Exchange call => router.offers.receive(from, call).await,
        ChangeOffer call => router.offers.receive_change(from, call).await,
        CloseSession call => agent.sessions.close(call.session),
        KeepSession call => agent.sessions.keep(call.session),
        MeasureVolumes call => volumes::measure(host, call).await.map_err(to_wire),
        DescribeVolume call => volumes::describe(host, call).await.map_err(to_wire),
        AcceptVolume call => volumes::accept(host, call).await.map_err(to_wire),
        FindData call => inventory::find_data(call).await,
        FindPortsInUse call => inventory::ports_in_use(host, call.ports).await,
        OpenVolumes call => agent.sessions.add(volumes::open(host, call), None).map_err(to_wire),
        ReadMoveProgress _ => agent.receiver.progress(),
        IdentifyEngine _ => inventory::identify_engine(host).await.map_err(to_wire),
        Greet _ => Err("a node cannot be its own client".into()),
        FindImage call => images.own_copy(&call.key).await,
        HoldImage call => images::hold(images, &call.key).await.map_err(to_wire),
        FindImageBlob call => images.own_size(call.digest).await,
        ReadImageBlob call => images.read(call).await.map(Into::into).map_err(to_wire),
        VerifyImageBlob call => images.verify(call.digest).await,
        ReadDigest call => consistency::digest(replica, call.log_index).await,
        Echo _ => peer::Echoed { at: mesh_os::clock::wall(), gateway: router.name_server() },
        ReadSnapshot call => consistency::snapshot_chunk(replica, call).await.map_err(to_wire),
        PrepareTunnel call => router.prepare_tunnel(call.index).await.map_err(to_wire),
        ProbeTunnel call => router.probe_tunnel(call).await.map_err(to_wire),
        Settle call => router.settle_at(call.index).await,
        ReadSignals call => agent.sample(call).await,
        ReadUsage call => agent.usage(call.services).await,
        ReadAccessLog call => {
            logs::read(data, LogId::Access(call.service), call.from, Filter::default()).await
        },
        TestBackupTarget call => {
            let repository = Repository::new(call.target.into(), data.restic_cache());
            let (hostname, machine) = mesh_restic::lock_identity();
            let opened = repository.open(true).await.map_err(to_wire);
            opened.map(|repository| TargetTest { repository, hostname, machine })
        },
        OpenBackupJob call => {
            agent.sessions.add(backup::open(backups, call), None).map_err(to_wire)
        },
        ReadDataSizes call => agent.sizes.read(host, call.locations).await,
        OpenStandby call => {
            agent.standbys.open(call).and_then(|it| agent.sessions.add(it, None)).map_err(to_wire)
        },
        ReadStandbyCopies _ => agent.standbys.statuses(),
        SeekLog call => logs::seek(data, call).await,
        SearchLog call => logs::read(data, call.log, call.from, call.filter).await,
        FindFailedTasks call => logs::find_failed(data, call).await,
        SuspectRequests call => supervisors.suspect_requests(&call.services),
        ReadRecentRequests call => monitor.requests.recent(call.service),
        ReadHistory call => monitor.read_history(call.query).await.map_err(to_wire),
        ReadHost _ => host_control.status().await.map_err(to_wire),
        UpgradeHost call => host_control.upgrade(call).await.map_err(to_wire),
        RebootHost call => host_control.reboot(call).await.map_err(to_wire),
    }
}

/// The released replies carry an error as text, with its causes.
fn to_wire(error: impl Display) -> String {
    format!("{error:#}")
}
