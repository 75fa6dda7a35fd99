//! Answering other nodes.

use std::{io, path::Path, sync::Arc};

use futures::FutureExt;
use mesh_core::ids::NodeId;
use mesh_wire::{
    log::LogId,
    peer::{self, Lane, Request},
};
use tokio::runtime::Handle;

use super::Daemon;
use crate::{
    catalog::consistency,
    images,
    membership::join,
    net::{Handler, reply},
};

/// Gossip and Raft are answered on the thread where they arrive. All else goes to the
/// calling thread's runtime, so that the actors' load cannot starve those two.
pub(super) fn handler(daemon: Arc<Daemon>) -> Handler {
    let actors = Handle::current();
    Box::new(move |key, request| {
        let is_urgent = request.lane() == Lane::Control
            || matches!(request, Request::Snapshot(_) | Request::Propose(_));
        let answer = daemon.clone().answer(key, request);
        if is_urgent {
            answer.map(Some).boxed()
        } else {
            actors.spawn(answer).map(Result::ok).boxed()
        }
    })
}

impl Daemon {
    async fn answer(self: Arc<Self>, key: Arc<[u8]>, request: Request) -> Vec<u8> {
        let Self { net, replica, policies, images, .. } = &*self;
        let from = NodeId::of_key(&key);
        macro_rules! answers {
            ($($name:ident $call:tt => $answer:expr,)+) => {
                match request {
                    $(Request::$name($call) => reply::<peer::$name>($answer),)+
                }
            };
        }
        answers! {
            Join call => join::admit(net, replica, &key, call).await,
            Gossip call => self.gossip.receive(call.packet.into_vec()),
            ForwardGossip call => self.gossip.forward(call.to, call.packet),
            Append call => replica.append(from, call.request).await,
            Vote call => replica.raft.vote(call.request).await.map_err(|error| error.to_string()),
            Snapshot call => replica.install(call.request).await,
            Survey _ => peer::Surveyed { roster: net.roster(), last_log_index: replica.last_log_index() },
            Propose call => replica.commit(call.proposal).await,
            Barrier _ => replica.confirmed().await.map(|catalog| catalog.index),
            Lease _ => replica.grant_lease(from).await,
            Deliver call => self.supervisors.deliver(from, call.reports),
            Collect call => self.agent.report_on(call.service).await,
            Inspect call => self.supervisors.inspect(call).await,
            InspectMany call => self.supervisors.inspect_many(call).await,
            ReadLog call => self.with_log(LogId::Task(call.task), move |it| mesh_log::read(it, call.from)).await,
            Execute call => self.agent.execute(call).await,
            ReadBlob call => policies.blobs.chunk(call.digest, call.offset).await.map(Into::into),
            HoldBlob call => match policies.blobs.claim(call.digest) {
                true => Ok(()),
                false => policies.blobs.get(call.digest, vec![from]).await.map(drop).map_err(in_words),
            },
            TakeInventory call => self.agent.take_inventory(call).await.map_err(in_words),
            ResolveImage call => self.agent.resolve_image(call).await.map_err(in_words),
            DeleteVolume call => self.agent.delete_volume(call).await.map_err(in_words),
            OpenSession call => self.agent.open_session(call).await,
            OpenOneOff call => self.agent.open_one_off(call).await,
            WriteSession call => self.agent.sessions.write(call.session, call.input).await,
            ReadSession call => self.agent.sessions.read(call.session).await,
            Exchange call => self.router.receive(from, call).await,
            ChangeOffer call => self.router.receive_change(from, call).await,
            CloseSession call => self.agent.sessions.close(call.session),
            KeepSession call => self.agent.sessions.keep(call.session),
            MeasureVolumes call => self.agent.volumes.measure(call).await.map_err(in_words),
            DescribeVolume call => self.agent.volumes.describe(call).await.map_err(in_words),
            AcceptVolume call => self.agent.volumes.accept(call).await.map_err(in_words),
            FindData call => self.agent.find_data(call).await,
            FindPortsInUse call => self.agent.ports_in_use(call.ports).await,
            OpenVolumes call => self.agent.sessions.add(self.agent.volumes.open(call)),
            ReadMoveProgress _ => self.agent.volumes.progress(),
            IdentifyEngine _ => self.agent.identify_engine().await.map_err(in_words),
            Greet _ => Err("a node cannot be its own client".into()),
            FindImage call => images.own_copy(&call.key).await,
            HoldImage call => images::hold(images, &call.key).await.map_err(in_words),
            FindImageBlob call => images.own_size(call.digest).await,
            ReadImageBlob call => images.read(call).await.map(Into::into).map_err(in_words),
            VerifyImageBlob call => images.verify(call.digest).await,
            ReadDigest call => consistency::digest(replica, call.log_index).await,
            Echo _ => peer::Echoed { at: mesh_os::clock::wall(), gateway: self.router.name_server() },
            ReadSnapshot call => consistency::snapshot_chunk(replica, call).await.map_err(in_words),
            PrepareTunnel call => self.router.prepare_tunnel(call.index).await.map_err(in_words),
            ProbeTunnel call => self.router.probe_tunnel(call).await.map_err(in_words),
            Settle call => self.router.settle_at(call.index).await,
            ReadSignals call => self.agent.sample(call).await,
            ReadUsage call => self.agent.usage(call.services).await,
            ReadAccessLog call => self.with_log(LogId::Access(call.service), move |it| mesh_log::read(it, call.from)).await,
            SeekLog call => self.with_log(call.log, move |it| mesh_log::seek(it, call.window)).await,
        }
    }

    async fn with_log<T: Send + 'static>(
        &self,
        log: LogId,
        read: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> Result<T, String> {
        let directory = match log {
            LogId::Task(task) => self.data.task(task),
            LogId::Access(service) => self.data.access_log(service),
        };
        let result = tokio::task::spawn_blocking(move || read(&directory)).await;
        result.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
    }
}

fn in_words(error: anyhow::Error) -> String {
    format!("{error:#}")
}
