//! Policy modules, which must be checked and stored before a command refers to them.

use std::collections::BTreeSet;

use mesh_api::{Changed, DefaultPolicy, Deploy, Failure, FailureKind, StoredModule};
use mesh_core::{
    catalog::{Command, PolicyModule, Proposal, state},
    codec::Feature,
    ids::Digest,
    policy::{BUILT_IN, Hook, MAX_SETTINGS_BYTES, Module, PolicyChoice},
    text,
};
use mesh_policy_host::{LoadError, Program};

use super::Admission;
use crate::{
    catalog::{WriteError, proposal, write_deadline},
    policy::PolicyLibrary,
};

/// Checks a module and keeps it for a while, for a deploy to refer to.
pub async fn store(library: &PolicyLibrary, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
    let (digest, program) = library.accept(wasm).await.map_err(load_failure)?;
    Ok(StoredModule { digest, hooks: program.recorded_hooks() })
}

pub async fn add(
    admission: &Admission,
    name: String,
    wasm: Vec<u8>,
) -> Result<StoredModule, Failure> {
    let size = wasm.len() as u64;
    let (digest, program) = admission.policies.accept(wasm).await.map_err(load_failure)?;
    replicate(admission, digest).await?;
    for (user, hook) in state::policy_users(&admission.replica.catalog(), &name) {
        // The catalog assumes that a module with the first six hooks also has the later ones.
        if !hook.is_of_first_contract() && !program.hooks().contains(&hook) {
            return Err(FailureKind::Refused.because(format!(
                "{user} uses `{name}` for {hook}, and the new module lacks that hook"
            )));
        }
    }
    let hooks = program.recorded_hooks();
    let module = PolicyModule { digest, size, hooks: hooks.clone() };
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let adding = proposal(Command::AddPolicy { name, module });
    let adding = feature_of(&program).into_iter().fold(adding, Proposal::needing);
    admission.commit(&admission.check(&catalog, adding).await?, deadline).await?;
    Ok(StoredModule { digest, hooks })
}

pub async fn set_default(
    admission: &Admission,
    DefaultPolicy { hook, name, settings, shadow }: DefaultPolicy,
) -> Result<Changed, Failure> {
    let settings = serde_json::Value::Object(settings).to_string();
    if settings.len() > MAX_SETTINGS_BYTES {
        return Err(FailureKind::Invalid.because(format!(
            "the settings are larger than the limit of {} KiB",
            MAX_SETTINGS_BYTES >> 10
        )));
    }
    let choice = PolicyChoice { module: Module::Named(name.clone()), settings };
    check_hook(admission, &choice.module, hook).await?;
    let command = match shadow {
        true => Command::DefaultShadow(hook, (name != BUILT_IN).then_some(choice)),
        false => Command::DefaultPolicy { hook, name, settings: choice.settings },
    };
    admission.write(|_| Ok(command)).await
}

/// Checks the policies that a deploy chooses, and replicates those that came as files. Returns
/// the feature that their answers need.
pub(super) async fn prepare(
    admission: &Admission,
    deploy: &Deploy,
) -> Result<Option<Feature>, Failure> {
    let (mut digests, mut feature) = (BTreeSet::new(), None);
    for (hook, choice) in deploy.services.iter().flat_map(|spec| spec.settings.choices()) {
        feature = feature.or(check_hook(admission, &choice.module, *hook).await?);
        if let Module::File { digest, .. } = choice.module {
            digests.insert(digest);
        }
    }
    for digest in digests.into_iter().filter(|_| !deploy.dry_run) {
        replicate(admission, digest).await?;
    }
    Ok(feature)
}

/// Checks that `module` has `hook`, in the cases where the catalog cannot tell. Returns the
/// feature that its answers need.
async fn check_hook(
    admission: &Admission,
    module: &Module,
    hook: Hook,
) -> Result<Option<Feature>, Failure> {
    let is_recorded = matches!(module, Module::Named(_)) && hook.is_of_first_contract();
    let digest = admission.replica.catalog().policies.digest(module);
    let Some(digest) = digest.filter(|_| !is_recorded) else { return Ok(None) };
    let program = admission.policies.program(digest).await.map_err(load_failure)?;
    if program.hooks().contains(&hook) {
        return Ok(feature_of(&program));
    }
    let (name, only) = (module.name(), text::list(program.hooks()));
    Err(FailureKind::Invalid.because(format!("policy {name} has no {hook} hook, only {only}")))
}

fn feature_of(program: &Program) -> Option<Feature> {
    program.needs_second_contract().then_some(Feature::SecondContract)
}

/// Copies a module to a majority of the voters.
async fn replicate(admission: &Admission, digest: Digest) -> Result<(), Failure> {
    let Admission { replica, policies, .. } = admission;
    // So that a missing quorum is reported at once, and not after a transfer.
    replica.fresh(write_deadline()).await?;
    if !policies.blobs.spread(digest, replica.voters()).await {
        return Err(WriteError::NoQuorum(replica.missing_voters()).into());
    }
    Ok(())
}

fn load_failure(error: LoadError) -> Failure {
    match error {
        LoadError::Unusable(why) => FailureKind::Invalid.because(why),
        LoadError::Unavailable(error) => error.into(),
    }
}
