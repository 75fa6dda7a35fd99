//! Policy modules, which must be checked and stored before a command refers to them.

use std::collections::BTreeSet;

use mesh_api::{Changed, Deploy, Failure, FailureKind, StoredModule};
use mesh_core::{
    catalog::{Command, PolicyModule},
    ids::Digest,
    policy::{BUILT_IN, Hook, Module, PolicyChoice},
};
use mesh_policy_host::LoadError;

use super::Admission;
use crate::catalog::{WriteError, proposal, write_deadline};

fn load_failure(error: LoadError) -> Failure {
    match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    }
}

impl Admission {
    /// Checks a module and keeps it for a while, for a deploy to refer to.
    pub async fn store_module(&self, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
        let (digest, program) = self.policies.accept(wasm).await.map_err(load_failure)?;
        Ok(StoredModule { digest, hooks: program.recorded_hooks() })
    }

    pub async fn add_policy(&self, name: String, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
        let size = wasm.len() as u64;
        let (digest, program) = self.policies.accept(wasm).await.map_err(load_failure)?;
        self.replicate(digest).await?;
        for (user, hook) in self.replica.catalog().policy_users(&name) {
            // The catalog takes a module with the first six hooks to have all.
            if !hook.is_of_first_format() && !program.hooks().contains(&hook) {
                return Err(FailureKind::Refused.because(format!(
                    "{user} uses `{name}` for {hook}, and the new module lacks that hook"
                )));
            }
        }
        let hooks = program.recorded_hooks();
        let adding = proposal(Command::AddPolicy {
            name,
            module: PolicyModule { digest, size, hooks: hooks.clone() },
        });
        // So that the mesh rises to the level at which every node can load it.
        let adding = if program.needs_second_contract() { self.signed(adding) } else { adding };
        self.commit(&adding, write_deadline()).await?;
        Ok(StoredModule { digest, hooks })
    }

    pub async fn set_default_policy(
        &self,
        hook: Hook,
        choice: PolicyChoice,
        is_shadow: bool,
    ) -> Result<Changed, Failure> {
        self.check_choice(hook, &choice).await?;
        let command = match is_shadow {
            true => Command::DefaultShadow(hook, Some(choice).filter(|it| !it.is_named(BUILT_IN))),
            false => Command::DefaultPolicy {
                hook,
                name: choice.module.name().into(),
                settings: choice.settings,
            },
        };
        self.write(|_| Ok(command)).await
    }

    /// Checks the policy files of a deploy, and gets them onto a majority of the voters. Returns whether
    /// release 1 could not load one.
    pub(super) async fn replicate_modules(&self, request: &Deploy) -> Result<bool, Failure> {
        let (mut digests, mut needs_second_contract) = (BTreeSet::new(), false);
        for (hook, choice) in request.services.iter().flat_map(|spec| spec.settings.choices()) {
            needs_second_contract |= self.check_choice(*hook, choice).await?;
            if let Module::File { digest, .. } = choice.module {
                digests.insert(digest);
            }
        }
        for digest in digests.into_iter().filter(|_| !request.dry_run) {
            self.replicate(digest).await?;
        }
        Ok(needs_second_contract)
    }

    /// As far as the catalog cannot, for want of a compiler. Returns the same.
    async fn check_choice(
        &self,
        hook: Hook,
        PolicyChoice { module, .. }: &PolicyChoice,
    ) -> Result<bool, Failure> {
        let is_known = matches!(module, Module::Named(_)) && hook.is_of_first_format();
        let Some(digest) = self.replica.catalog().policies.digest(module).filter(|_| !is_known)
        else {
            return Ok(false);
        };
        let program = self.policies.program(digest).await.map_err(load_failure)?;
        if !program.hooks().contains(&hook) {
            let (name, only) = (module.name(), mesh_core::text::list(program.hooks()));
            return Err(FailureKind::Invalid
                .because(format!("policy {name} has no {hook} hook, only {only}")));
        }
        Ok(program.needs_second_contract())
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
