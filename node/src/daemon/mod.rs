//! `meshnode start`: putting a node together.
//!
//! One thread runs the connections between nodes, gossip and Raft; one the agent; one the routing;
//! and the main thread the supervisors and the API.

mod bootstrap;
mod identity;
mod idle;
mod lifecycle;
mod logs;
mod options;
mod peers;
pub mod platform;
pub mod process;
mod restore;

use std::sync::Arc;

use anyhow::Result;
pub use bootstrap::Member;
use mesh_core::{ids::Index, model::Profile};
pub use options::{LogFormat, Options};
use platform::Platform;
use tokio::sync::oneshot;

use crate::{
    admission::{Admission, expiry},
    agent::{self, AgentHandle, Past},
    api, backup, certificates,
    doctor::Doctor,
    host_control::HostControl,
    images::ImageLibrary,
    membership::{Membership, controller, gossip::Gossip, outages, versions},
    monitor::Monitor,
    policy::PolicyLibrary,
    supervisor::{self, Supervisors},
    traffic::{Offers, Router, trial, tunnel::WireGuard},
    webhooks,
};

pub struct Daemon {
    pub handles: api::Handles,
    platform: Arc<dyn Platform>,
    seeds: Vec<String>,
    joined_at: Option<Index>,
    gossip: Gossip,
    router: Arc<Router>,
    agent: AgentHandle,
    backups: Arc<backup::Worker>,
}

#[derive(Debug, PartialEq)]
pub enum Ending {
    Stop,
    Restart,
    /// The daemon must restart, because its catalog has been replaced.
    Repaired,
}

impl Daemon {
    /// Call on an actix thread. `is_repaired` means that the last daemon ended as `Repaired`.
    pub async fn start(
        platform: Arc<dyn Platform>,
        member: Member,
        is_repaired: bool,
    ) -> Result<Arc<Self>> {
        let Member { data, profile, net, replica, engine, gossip, listener, .. } = member;
        let alive = gossip.alive.clone();
        let policies = PolicyLibrary::start(&data, net.clone(), replica.clone())?;
        let images =
            ImageLibrary::start(&data, engine.clone(), net.clone(), replica.clone(), alive.clone());
        let supervisors = Supervisors::start(supervisor::Dependencies {
            net: net.clone(),
            replica: replica.clone(),
            policies: policies.clone(),
        });
        let router = Router::start(
            &data,
            &profile,
            platform.runtime("traffic")?,
            platform.gateway_launcher(),
            Offers::new(&data, profile.generation, net.clone(), replica.clone(), alive.clone()),
            WireGuard::new(data.clone(), member.key, listener.address.port()),
        );
        let dependencies = agent::Dependencies {
            data: data.clone(),
            net: net.clone(),
            replica: replica.clone(),
            router: router.clone(),
            images: images.clone(),
        };
        let past = Past { has_new_address: member.has_new_address, is_repaired };
        let agent = start_agent(platform.clone(), dependencies, profile.clone(), past).await?;
        let membership =
            Membership::new(profile, member.store, net.clone(), replica.clone(), alive.clone());
        let admission = Admission::new(
            net.clone(),
            replica.clone(),
            alive.clone(),
            policies.clone(),
            images.clone(),
        );
        let backups = Arc::new(backup::Worker::new(agent.host.clone(), policies.clone()));
        let handles = api::Handles {
            admission: Arc::new(admission),
            data: Arc::new(data.clone()),
            doctor: Arc::new(Doctor {
                alive: alive.clone(),
                data: data.clone(),
                engine,
                net: net.clone(),
                replica: replica.clone(),
                router: router.clone(),
            }),
            gateway: router.gateway.clone(),
            host_control: Arc::new(HostControl::new(agent.clone(), platform.socket())),
            monitor: Arc::new(Monitor::new(agent.clone())),
            images,
            membership: Arc::new(membership),
            net: net.clone(),
            policies,
            replica: replica.clone(),
            supervisors,
        };
        let (seeds, joined_at) = (member.seeds, member.joined_at);
        let daemon =
            Arc::new(Self { handles, platform, seeds, joined_at, gossip, router, agent, backups });
        net.serve(listener, peers::handler(daemon.clone()), api::greeter(daemon.handles.clone()));
        let since_quorum = outages::since_noted_quorum(&data);
        controller::start(&member.runtime, &replica, &net, &alive, member.is_behind, since_quorum);
        tokio::spawn(certificates::keep_current(replica.clone(), net.clone(), alive));
        tokio::spawn(trial::encrypt_when_ready(replica.clone(), net.clone()));
        if joined_at.is_some() {
            tokio::spawn(trial::check_newcomer(replica.clone(), net.clone()));
        }
        tokio::spawn(versions::report_old_members(replica.clone(), net.clone()));
        tokio::spawn(expiry::keep_removing(Admission::clone(&daemon.handles.admission)));
        tokio::spawn(webhooks::keep_sending(replica.clone()));
        tokio::spawn(webhooks::resolution::keep_resolving(replica.clone()));
        tokio::spawn(webhooks::heartbeat::keep_sending(replica.clone()));
        tokio::spawn(backup::run(daemon.backups.clone()));
        Ok(daemon)
    }

    /// Takes part in the mesh until `stop` completes, or the daemon has to stop or restart.
    pub async fn run(&self, stop: impl Future) -> Result<Ending> {
        let api::Handles { membership, replica, .. } = &self.handles;
        let registered = async {
            membership.register(self.joined_at).await?;
            tokio::join!(membership.forget_old_address(), lifecycle::log_events(replica));
            anyhow::Ok(Ending::Stop)
        };
        tokio::select! {
            ending = registered => return ending,
            () = membership.look_for_leader(&self.seeds) => {}
            () = lifecycle::until_removed(membership, &self.agent) => return Ok(Ending::Stop),
            () = lifecycle::until_disk_recovers(&self.handles) => return Ok(Ending::Restart),
            () = lifecycle::until_repaired(&self.handles) => return Ok(Ending::Repaired),
            Err(error) = membership.until_copied() => return Err(error),
            () = membership.restart.notified() => return Ok(Ending::Restart),
            _ = stop => {}
        }
        membership.announce_stop().await;
        tracing::info!("the daemon has stopped; any tasks that it has left keep running");
        Ok(Ending::Stop)
    }
}

async fn start_agent(
    platform: Arc<dyn Platform>,
    dependencies: agent::Dependencies,
    profile: Profile,
    past: Past,
) -> Result<AgentHandle> {
    let (started, agent) = oneshot::channel();
    platform.clone().spawn_actors(Box::new(move || {
        let starting = AgentHandle::start(dependencies, platform.executor(), profile, past);
        actix::spawn(async { started.send(starting.await) });
    }));
    agent.await?
}
