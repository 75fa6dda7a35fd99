//! Serves the API to clients with a credential, over the port that the nodes use with each other.

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::FutureExt;
use hmac::Mac;
use hyper::server::conn::http1;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use libp2p_core::muxing::SubstreamBox;
use mesh_core::ids::Digest;
use mesh_os::clock;
use mesh_transport::credential;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::mpsc, task::JoinSet, time::sleep};
use tokio_util::compat::FuturesAsyncReadCompatExt;

use super::{handles::Handles, view::Reader};
use crate::{admission::Holder, net::Greeter};

/// Also gives a new credential time to replicate, so a wrong one needs no call to the leader.
const WRONG_CREDENTIAL_DELAY: Duration = Duration::from_secs(1);
const CONNECTIONS: usize = 512;
const CONNECTIONS_PER_CREDENTIAL: usize = 64;
const REQUESTS_PER_CONNECTION: usize = 256;
/// How often a connection's credential is checked for expiry.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

struct Server {
    handles: Handles,
    router: axum::Router<Handles>,
    connections: Mutex<HashMap<Digest, usize>>,
}

/// Requests are answered on the calling thread's runtime.
pub(super) fn greeter(handles: Handles, router: axum::Router<Handles>) -> Greeter {
    let (server, runtime) =
        (Arc::new(Server { handles, router, connections: Mutex::default() }), Handle::current());
    Box::new(move |key| {
        let greeting = runtime.spawn(server.clone().greet(Digest::of(&key)));
        greeting.map(|done| done.map_err(|error| error.to_string())?).boxed()
    })
}

impl Server {
    async fn greet(
        self: Arc<Self>,
        key: Digest,
    ) -> Result<([u8; 32], mpsc::Sender<SubstreamBox>), String> {
        let Handles { replica, net, .. } = &self.handles;
        let check = || {
            replica.catalog().credential(&key, clock::wall()).cloned().map_err(|it| it.to_string())
        };
        if check().is_err() {
            sleep(WRONG_CREDENTIAL_DELAY).await;
            check()?;
        }
        // So that a revocation holds on every node by the time that its command returns.
        Reader { replica: replica.clone(), net: net.clone(), credential: None }.view().await;
        let credential = check()?;
        let proof =
            credential::proof(&credential.proof_key, &net.key).finalize().into_bytes().into();
        let mut connections = self.connections.lock();
        if connections.values().sum::<usize>() >= CONNECTIONS
            || connections.get(&key) >= Some(&CONNECTIONS_PER_CREDENTIAL)
        {
            return Err(format!(
                "too many connections: a node accepts {CONNECTIONS} clients, and \
                 {CONNECTIONS_PER_CREDENTIAL} per credential; try again later"
            ));
        }
        *connections.entry(key).or_default() += 1;
        let (sender, streams) = mpsc::channel(REQUESTS_PER_CONNECTION);
        tokio::spawn(self.clone().serve(Holder { key, credential }, streams));
        Ok((proof, sender))
    }

    async fn serve(self: Arc<Self>, holder: Holder, mut streams: mpsc::Receiver<SubstreamBox>) {
        let (key, mut catalogs, mut requests) =
            (holder.key, self.handles.replica.subscribe(), JoinSet::new());
        let router =
            self.router.clone().with_state(self.handles.clone()).layer(axum::Extension(holder));
        let (service, mut http) = (TowerToHyperService::new(router), http1::Builder::new());
        http.timer(TokioTimer::new());
        while catalogs.borrow_and_update().catalog.credential(&key, clock::wall()).is_ok() {
            tokio::select! {
                biased;
                Ok(()) = catalogs.changed() => {}
                Some(_) = requests.join_next() => {}
                stream = streams.recv() => {
                    let Some(stream) = stream else { break };
                    if requests.len() < REQUESTS_PER_CONNECTION {
                        let io = TokioIo::new(stream.compat());
                        requests.spawn(http.serve_connection(io, service.clone()));
                    }
                }
                () = sleep(CHECK_INTERVAL) => {}
            }
        }
        drop(streams);
        self.connections.lock().retain(|it, count| {
            *count -= usize::from(*it == key);
            *count > 0
        });
    }
}
