//! Policy modules, which must be checked and stored before a command refers to them.

use std::collections::BTreeSet;

use mesh_api::{Deploy, Failure, FailureKind, StoredModule};
use mesh_core::{
    catalog::{Command, PolicyModule},
    ids::Digest,
    policy::Module,
};
use mesh_policy_host::LoadError;

use super::Admission;
use crate::catalog::{WriteError, write_deadline};

pub fn load_failure(error: LoadError) -> Failure {
    match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    }
}

impl Admission {
    /// Checks a module and keeps it for a while, for a deploy to refer to.
    pub async fn store_module(&self, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
        let (digest, program) = self.policies.accept(wasm).await.map_err(load_failure)?;
        Ok(StoredModule { digest, hooks: program.hooks() })
    }

    pub async fn add_policy(&self, name: String, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
        let size = wasm.len() as u64;
        let stored = self.store_module(wasm).await?;
        self.replicate(stored.digest).await?;
        let module = PolicyModule { digest: stored.digest, size, hooks: stored.hooks.clone() };
        self.write(|_| Ok(Command::AddPolicy { name, module })).await?;
        Ok(stored)
    }

    /// Checks the policy files of a deploy, and gets them onto a majority of the voters.
    pub(super) async fn replicate_modules(&self, request: &Deploy) -> Result<(), Failure> {
        let mut digests = BTreeSet::new();
        for (hook, choice) in request.services.iter().flat_map(|spec| &spec.settings.policies) {
            let Module::File { name, digest } = &choice.module else { continue };
            let hooks = self.policies.program(*digest).await.map_err(load_failure)?.hooks();
            if !hooks.contains(hook) {
                let only = mesh_core::text::list(hooks);
                return Err(FailureKind::Invalid
                    .because(format!("policy {name} has no {hook} hook, only {only}")));
            }
            digests.insert(*digest);
        }
        for digest in digests.into_iter().filter(|_| !request.dry_run) {
            self.replicate(digest).await?;
        }
        Ok(())
    }

    /// Gets a blob onto a majority of the voters, which must come before anything refers to it.
    async fn replicate(&self, digest: Digest) -> Result<(), Failure> {
        // First, so that the want of a quorum is told at once and not after a transfer.
        self.replica.fresh(write_deadline()).await?;
        if !self.policies.blobs.spread(digest, self.replica.voters()).await {
            return Err(WriteError::NoQuorum(self.replica.missing_voters()).into());
        }
        Ok(())
    }
}
