//! The mesh's policies on this node: it keeps their modules ready, and turns a question into a decision, whatever the policy does.

mod blobs;

use std::{
    cell::RefCell,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
pub use blobs::Blobs;
use futures::{Stream, StreamExt, stream};
use mesh_core::{
    catalog::Catalog,
    ids::{Digest, NodeId},
    model::Service,
    policy::{Answer, BUILT_IN, Decision, Module, Question},
    time::Timestamp,
};
use mesh_os::data_dir::DataDir;
use mesh_policy_host::{Cache, LoadError, Program, Run};
use tokio::sync::Semaphore;

use crate::{catalog::Replica, net::Net};

/// Bounds the threads and the memory that users' policies take at once.
const RUNNING_AT_ONCE: usize = 64;
/// Of one service's questions for one hook.
const ASKED_AT_ONCE: usize = 4;
/// A run that fails after this long has most likely met a limit, as the next one would.
const SLOW_FAILURE: Duration = Duration::from_millis(200);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const HOUSEKEEPING: Duration = Duration::from_secs(60);

pub struct PolicyLibrary {
    pub blobs: Blobs,
    cache: Cache,
    replica: Arc<Replica>,
    running: Arc<Semaphore>,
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
        });
        tokio::spawn(host.clone().prepare_ahead());
        Ok(host)
    }

    /// Voters first, as a majority of them has every blob that is referred to.
    pub fn sources(&self) -> Vec<NodeId> {
        let (catalog, voters, mut peers) =
            (self.replica.catalog(), self.replica.voters(), self.blobs.net.peers());
        peers.sort_by_key(|id| {
            (catalog.nodes.get(id).is_none_or(|node| node.is_lost()), !voters.contains(id))
        });
        peers
    }

    pub fn shipped_digest(&self, name: &str) -> Option<Digest> {
        self.cache.shipped_digest(name)
    }

    pub async fn program(&self, digest: Digest) -> Result<Arc<Program>, LoadError> {
        self.cache.get(digest, async { self.blobs.get(digest, self.sources()).await }).await
    }

    /// Compiles and checks a module, and stores it on this node if it is a policy.
    pub async fn accept(&self, wasm: Vec<u8>) -> Result<(Digest, Arc<Program>), LoadError> {
        let digest = self.blobs.put(wasm).await?;
        Ok((digest, self.program(digest).await?))
    }

    /// Fetches and compiles every module in use, so that no failover waits for a compiler.
    async fn prepare_ahead(self: Arc<Self>) {
        if let Err(error) = self.cache.shipped(BUILT_IN).await {
            tracing::error!("cannot load the built-in policy: {error}");
        }
        let mut catalogs = self.replica.subscribe();
        let mut cleaned_at = tokio::time::Instant::now();
        loop {
            let catalog = catalogs.borrow_and_update().catalog.clone();
            let mut complete = true;
            for digest in catalog.blobs() {
                complete &=
                    self.blobs.has(digest) || self.blobs.get(digest, self.sources()).await.is_ok();
                complete &= !matches!(self.program(digest).await, Err(LoadError::Unavailable(_)));
            }
            for name in
                catalog.chosen_policies().filter(|name| !catalog.policies.added.contains_key(*name))
            {
                let _ = self.cache.shipped(name).await;
            }
            if cleaned_at.elapsed() > HOUSEKEEPING && *self.replica.registered.borrow() {
                self.cache.retain(&self.blobs.retain(&self.replica.catalog().blobs()));
                cleaned_at = tokio::time::Instant::now();
            }
            // It scans every service, so a busy catalog is looked at only now and then.
            tokio::time::sleep(Duration::from_millis(250)).await;
            let _ = tokio::time::timeout(
                if complete { HOUSEKEEPING } else { RETRY_PAUSE },
                catalogs.changed(),
            )
            .await;
        }
    }

    /// Decides questions of one hook side by side, and gives each with its key as it comes. Once the
    /// policy has only ever been slow to fail, the rest fail at once: a lost node may leave thousands.
    pub fn decide_all<K>(
        self: Arc<Self>,
        catalog: Arc<Catalog>,
        service: Arc<Service>,
        questions: Vec<(K, Question)>,
    ) -> impl Stream<Item = (K, Decision)> {
        // Absent once it has answered.
        let slow_failure = Rc::new(RefCell::new(Some(None::<String>)));
        let decide = move |(key, question)| {
            let (this, catalog, service) = (self.clone(), catalog.clone(), service.clone());
            let slow_failure = slow_failure.clone();
            async move {
                let (began, failure) = (Instant::now(), slow_failure.borrow().clone().flatten());
                let decision = this.decide_unless(failure, &catalog, &service, question).await;
                match (&decision.error, &mut *slow_failure.borrow_mut()) {
                    (None, state) => *state = None,
                    (Some(error), Some(first @ None)) if began.elapsed() > SLOW_FAILURE => {
                        *first = Some(format!("it was not asked, as it had just failed: {error}"));
                    }
                    _ => {}
                }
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
        self.decide_unless(None, catalog, service, question).await
    }

    /// With a `failure`, the chosen policy is taken to have failed so, and is not run.
    async fn decide_unless(
        &self,
        failure: Option<String>,
        catalog: &Catalog,
        service: &Service,
        mut question: Question,
    ) -> Decision {
        let hook = question.hook();
        let context = question.context_mut();
        let at = Timestamp(context.now_ms);
        context.utc_offset_seconds = utc_offset(catalog.settings.time_zone.as_deref(), at);
        let json = serde_json::to_value(&question).unwrap_or_default();
        let module = catalog.policies.choice(service, hook).module;
        let Run { answer, output } = match failure {
            Some(error) => Run { answer: Err(error), output: String::new() },
            None => self.run(catalog, &module, hook, &json).await,
        };
        let (answer, error) = match (answer, hook.fallback()) {
            (Ok(answer), _) => (answer, None),
            (Err(error), Some(action)) => (
                Answer::new(action, format!("policy {} failed: {error}", module.name())),
                Some(error),
            ),
            (Err(error), None) => {
                let built_in =
                    self.run(catalog, &Module::Named(BUILT_IN.into()), hook, &json).await;
                // Should even that fail, the last action of each such hook disturbs nothing.
                let inert = |why| Answer::new(hook.actions()[hook.actions().len() - 1], why);
                (built_in.answer.unwrap_or_else(inert), Some(error))
            }
        };
        let digest =
            catalog.policies.digest(&module).or_else(|| self.cache.shipped_digest(module.name()));
        Decision {
            at,
            hook,
            policy: module.name().into(),
            digest,
            question: json.to_string(),
            answer,
            error,
            output,
            overruled: None,
        }
    }

    /// A module that this node cannot get at yet delays its question, and does not fail it.
    async fn run(
        &self,
        catalog: &Catalog,
        module: &Module,
        hook: mesh_core::policy::Hook,
        question: &serde_json::Value,
    ) -> Run {
        let digest = catalog.policies.digest(module);
        let mut warned = false;
        loop {
            let loaded = match digest {
                Some(digest) => self.program(digest).await,
                None => self.cache.shipped(module.name()).await,
            };
            match loaded {
                Ok(program) => {
                    let permit = match digest {
                        Some(_) => self.running.clone().acquire_owned().await.ok(),
                        None => None,
                    };
                    return program.ask(hook, question.clone(), permit).await;
                }
                Err(LoadError::Unusable(error)) => {
                    return Run { answer: Err(error), output: String::new() };
                }
                Err(error) if !std::mem::replace(&mut warned, true) => {
                    tracing::warn!("policy {} is not ready: {error}", module.name())
                }
                Err(_) => {}
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }
}

fn utc_offset(zone: Option<&str>, at: Timestamp) -> i32 {
    let offset = || {
        let instant = jiff::Timestamp::from_millisecond(i64::try_from(at.0).ok()?).ok()?;
        Some(jiff::tz::TimeZone::get(zone?).ok()?.to_offset(instant).seconds())
    };
    offset().unwrap_or(0)
}
