//! Runs the mesh's policies on this node. It keeps their modules compiled, and turns every question
//! into a decision, even if the policy fails.

mod blobs;
mod load;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
pub use blobs::Blobs;
use futures::{Stream, StreamExt, stream};
use mesh_core::{
    catalog::{
        Catalog,
        view::policies::{chosen_policies, policy_blobs},
    },
    ids::{Digest, NodeId},
    model::Service,
    policy::{BUILT_IN, Decision, Hook, Question},
};
use mesh_os::data_dir::DataDir;
use mesh_policy_host::{Cache, Failures, LoadError, Modules, Program, Run, decide};
use serde_json::Value;
use tokio::sync::Semaphore;

use crate::{
    catalog::{Applied, Replica},
    net::Net,
};

/// Bounds the threads and the memory that users' policies take at once.
const RUNNING_AT_ONCE: usize = 64;
/// Per service and hook.
const ASKED_AT_ONCE: usize = 4;
/// A run that fails after this long probably hit a resource limit, and so would the next.
const SLOW_FAILURE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const FIRST_COMPILE_DELAY: Duration = Duration::from_millis(500);
const HOUSEKEEPING: Duration = Duration::from_secs(60);

pub struct PolicyLibrary {
    pub blobs: Blobs,
    cache: Cache,
    replica: Arc<Replica>,
    running: Arc<Semaphore>,
    loads: load::Loads,
}

impl PolicyLibrary {
    pub fn start(data: &DataDir, net: Arc<Net>, replica: Arc<Replica>) -> Result<Arc<Self>> {
        let blobs = Blobs { directory: data.blobs(), net };
        let cache = Cache::new(data.compiled())?;
        let host = Arc::new(Self {
            blobs,
            cache,
            replica,
            running: Arc::new(Semaphore::new(RUNNING_AT_ONCE)),
            loads: Default::default(),
        });
        tokio::spawn(host.clone().prepare_ahead());
        Ok(host)
    }

    /// The nodes to fetch a module from. Voters come first: a majority has every module in use.
    pub fn sources(&self) -> Vec<NodeId> {
        let (catalog, voters, mut peers) =
            (self.replica.catalog(), self.replica.voters(), self.blobs.net.peers());
        peers.sort_by_key(|id| {
            (catalog.nodes.get(id).is_none_or(|node| node.is_lost()), !voters.contains(id))
        });
        peers
    }

    pub async fn program(&self, digest: Digest) -> Result<Arc<Program>, LoadError> {
        self.cache.get(digest, async { self.blobs.get(digest, self.sources()).await }).await
    }

    /// What `service` may be waiting for on this node: its own modules and the mesh's, and any that
    /// nothing uses yet, as a deploy of the service may be bringing it.
    pub fn awaited_by(&self, service: &Service) -> Vec<String> {
        let catalog = self.replica.catalog();
        let (policies, in_use) = (&catalog.policies, policy_blobs(&catalog));
        let describe = |digest: Digest| {
            let mut choices = service.settings.choices().chain(policies.choices());
            match choices.find(|(_, it)| policies.digest(&it.module) == Some(digest)) {
                Some((_, it)) => Some(format!("policy {} to be compiled", it.module.name())),
                None if in_use.contains(&digest) || !self.blobs.has(digest) => None,
                None => Some("a new policy module to be compiled, if a deploy brings it".into()),
            }
        };
        self.cache.awaited().into_iter().filter_map(describe).collect()
    }

    pub fn loaded(&self, digest: Digest) -> Option<Arc<Program>> {
        self.cache.loaded(digest)
    }

    /// `digest` is absent for a shipped policy.
    pub async fn load(
        &self,
        name: &str,
        digest: Option<Digest>,
    ) -> Result<Arc<Program>, LoadError> {
        match digest {
            Some(digest) => self.program(digest).await,
            None => self.cache.shipped(name).await,
        }
    }

    /// Compiles and checks a module, and stores it on this node if it is a policy.
    pub async fn accept(&self, wasm: Vec<u8>) -> Result<(Digest, Arc<Program>), LoadError> {
        let digest = self.blobs.put(wasm).await?;
        Ok((digest, self.program(digest).await?))
    }

    /// Fetches and compiles every module in use, so that no failover waits for a compiler.
    async fn prepare_ahead(self: Arc<Self>) {
        let mut catalogs = self.replica.subscribe();
        // Do not compete for CPU with the start of a new mesh and its first tasks.
        if self.replica.catalog().services.is_empty() {
            let is_needed = |it: &Applied| {
                !it.catalog.services.is_empty() || !it.catalog.policies.added.is_empty()
            };
            let _ = catalogs.wait_for(is_needed).await;
            tokio::time::sleep(FIRST_COMPILE_DELAY).await;
        }
        if let Err(error) = self.cache.shipped(BUILT_IN).await {
            tracing::error!("cannot load the built-in policy: {error}");
        }
        let mut cleaned_at = tokio::time::Instant::now();
        loop {
            let catalog = catalogs.borrow_and_update().catalog.clone();
            let mut complete = true;
            for digest in policy_blobs(&catalog) {
                complete &=
                    self.blobs.has(digest) || self.blobs.get(digest, self.sources()).await.is_ok();
                complete &= !matches!(self.program(digest).await, Err(LoadError::Unavailable(_)));
            }
            for name in
                chosen_policies(&catalog).filter(|name| !catalog.policies.added.contains_key(*name))
            {
                let _ = self.cache.shipped(name).await;
            }
            if cleaned_at.elapsed() > HOUSEKEEPING && *self.replica.registered.borrow() {
                self.cache.retain(&self.blobs.retain(&policy_blobs(&self.replica.catalog())));
                cleaned_at = tokio::time::Instant::now();
            }
            // Each round scans every service, so limit the rate while the catalog is busy.
            tokio::time::sleep(Duration::from_millis(250)).await;
            let pause = if complete { HOUSEKEEPING } else { RETRY_PAUSE };
            let _ = tokio::time::timeout(pause, catalogs.changed()).await;
        }
    }

    /// Decides questions of one hook concurrently, and yields each decision with its key. If the
    /// policy has only failed slowly so far, the rest fail at once: there may be thousands.
    pub fn decide_all<K>(
        self: Arc<Self>,
        catalog: Arc<Catalog>,
        service: Arc<Service>,
        questions: Vec<(K, Question)>,
    ) -> impl Stream<Item = (K, Decision)> {
        let histories = Rc::new(RefCell::new(Histories::default()));
        let decide = move |(key, question)| {
            let (this, catalog, service) = (self.clone(), catalog.clone(), service.clone());
            let histories = histories.clone();
            async move {
                let (began, known) = (Instant::now(), histories.borrow().failures());
                let decision = this.decide_knowing(&catalog, &service, question, known).await;
                histories.borrow_mut().add(&decision, began.elapsed());
                (key, decision)
            }
        };
        stream::iter(questions).map(decide).buffer_unordered(ASKED_AT_ONCE)
    }

    pub async fn decide(
        &self,
        catalog: &Catalog,
        service: &Service,
        question: Question,
    ) -> Decision {
        self.decide_knowing(catalog, service, question, Failures::default()).await
    }

    async fn decide_knowing(
        &self,
        catalog: &Catalog,
        service: &Service,
        mut question: Question,
        known: Failures,
    ) -> Decision {
        if question.hook() == Hook::Placement
            && catalog.policies.is_consulted(service, Hook::Placement)
        {
            self.loads.add_to(question.context_mut(), catalog, &self.blobs.net).await;
        }
        decide(self, catalog, service, question, known).await
    }
}

impl Modules for PolicyLibrary {
    /// If the module cannot be fetched yet, the question waits instead of failing.
    async fn run(&self, name: &str, digest: Option<Digest>, hook: Hook, question: &Value) -> Run {
        let mut warned = false;
        loop {
            match self.load(name, digest).await {
                Ok(program) => {
                    let permit = match digest {
                        Some(_) => self.running.clone().acquire_owned().await.ok(),
                        None => None,
                    };
                    return program.ask(hook, question.clone(), permit).await;
                }
                Err(LoadError::Unusable(error)) => return Run::failed(error),
                Err(error) if !std::mem::replace(&mut warned, true) => {
                    tracing::warn!("policy {name} is not ready: {error}")
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    fn shipped_digest(&self, name: &str) -> Option<Digest> {
        self.cache.shipped_digest(name)
    }
}

#[derive(Default)]
struct Histories {
    policies: BTreeMap<String, History>,
    shadow: History,
}

impl Histories {
    fn add(&mut self, decision: &Decision, took: Duration) {
        let only = decision.opinions.is_empty().then_some((&decision.policy, &decision.error));
        for (key, error) in decision.opinions.iter().map(|it| (&it.key, &it.error)).chain(only) {
            self.policies.entry(key.clone()).or_default().add(error.as_ref(), took);
        }
        self.shadow.add(decision.shadow.as_ref().and_then(|it| it.answer.as_ref().err()), took);
    }

    fn failures(&self) -> Failures {
        let policies =
            self.policies.iter().filter_map(|(key, it)| Some((key.clone(), it.failure()?)));
        Failures { policies: policies.collect(), shadow: self.shadow.failure() }
    }
}

/// How a policy has done so far on one batch of questions.
#[derive(Default)]
enum History {
    #[default]
    Unasked,
    SlowToFail(String),
    Answered,
}

impl History {
    fn add(&mut self, error: Option<&String>, took: Duration) {
        match (error, &self) {
            (None, _) => *self = Self::Answered,
            (Some(error), Self::Unasked) if took > SLOW_FAILURE => {
                *self = Self::SlowToFail(error.clone())
            }
            _ => {}
        }
    }

    fn failure(&self) -> Option<String> {
        let Self::SlowToFail(error) = self else { return None };
        Some(format!("the policy was not asked, because it had just failed: {error}"))
    }
}
