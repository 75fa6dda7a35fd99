//! Policy modules, which must be checked and stored before a command refers to them.

use std::collections::{BTreeMap, BTreeSet};

use mesh_api::{Changed, DefaultPolicy, Deploy, Failure, FailureKind, StoredModule};
use mesh_core::{
    catalog::{Authority, FactKey},
    catalog::{
        Catalog, Command, MeshPolicy, PolicyCommand, PolicyModule, Proposal, check::SHIPPED, state,
    },
    codec::Feature,
    ids::Digest,
    policy::{APPROVAL, BUILT_IN, Hook, MAX_SETTINGS_BYTES, Module, PolicyChoice},
    text,
    time::Timestamp,
};
use mesh_os::clock;
use mesh_policy_host::{LoadError, Program};

use super::{Admission, Caller};
use crate::{
    catalog::{WriteError, proposal, write_deadline},
    policy::PolicyLibrary,
};

/// Checks a module and keeps it for a while, for a deploy to refer to.
pub async fn store(library: &PolicyLibrary, wasm: Vec<u8>) -> Result<StoredModule, Failure> {
    let (digest, program) = library.accept(wasm).await.map_err(load_failure)?;
    Ok(StoredModule { digest, hooks: program.hooks() })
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
    for (hook, choice) in choices_of(&admission.replica.catalog(), &name) {
        program.check_settings(hook, &choice.settings).await.map_err(|why| {
            FailureKind::Refused.because(format!(
                "the new module refuses settings that `{name}` has for {hook}: {why}"
            ))
        })?;
    }
    let module = PolicyModule { digest, size, hooks: program.recorded_hooks() };
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let adding = proposal(Command::AddPolicy { name, module });
    let adding = feature_of(&program).into_iter().fold(adding, Proposal::needing);
    admission.commit(&admission.check(&catalog, adding).await?, deadline).await?;
    Ok(StoredModule { digest, hooks: program.hooks() })
}

/// Each different use of the policy `name`.
fn choices_of(catalog: &Catalog, name: &str) -> Vec<(Hook, PolicyChoice)> {
    let of_services = catalog.services.values().flat_map(|it| it.settings.choices());
    let named = of_services.chain(catalog.policies.choices()).filter(|(_, it)| it.is_named(name));
    let unique = BTreeMap::from_iter(named.map(|(hook, it)| ((*hook, &it.settings), it)));
    unique.into_iter().map(|((hook, _), it)| (hook, it.clone())).collect()
}

pub async fn set_default(
    admission: &Admission,
    DefaultPolicy { hook, name, settings, shadow, required, add, projects, remove }: DefaultPolicy,
) -> Result<Changed, Failure> {
    let is_plain = !required && !add && projects.is_empty();
    if [!is_plain, shadow, remove].into_iter().filter(|it| *it).count() > 1 {
        return Err(FailureKind::Invalid.because("`shadow` and `remove` go with no other option"));
    }
    if remove {
        return admission
            .write(|_| Ok(Command::Policy(PolicyCommand::RemoveDefault { hook, name })))
            .await;
    }
    let settings = serde_json::Value::Object(settings).to_string();
    if settings.len() > MAX_SETTINGS_BYTES {
        return Err(FailureKind::Invalid.because(format!(
            "the settings are larger than the limit of {} KiB",
            MAX_SETTINGS_BYTES >> 10
        )));
    }
    let choice = PolicyChoice { module: Module::Named(name.clone()), settings };
    let feature = check_choice(admission, hook, &choice).await?;
    let command = match (shadow, is_plain) {
        (true, _) => Command::DefaultShadow(hook, (name != BUILT_IN).then_some(choice)),
        (false, true) => {
            Command::DefaultPolicy { hook, name: name.clone(), settings: choice.settings }
        }
        (false, false) => {
            let policy = MeshPolicy { choice, is_required: required, projects };
            Command::Policy(PolicyCommand::SetDefault { hook, policy, keeps_others: add })
        }
    };
    let deadline = write_deadline();
    let catalog = admission.replica.fresh(deadline).await?;
    let change = admission
        .check(&catalog, feature.into_iter().fold(proposal(command), Proposal::needing))
        .await?;
    let mut changed = admission.commit(&change, deadline).await?;
    let kept = change.after().policies.defaults_for(hook);
    let namesakes = kept.iter().filter(|it| it.choice.is_named(&name)).count();
    changed.warnings.extend((add && namesakes > 1).then(|| {
        format!(
            "{hook} now has {name} {namesakes} times, and each is asked; to replace one, use \
             --remove first"
        )
    }));
    let is_dropped = |old: &MeshPolicy| old.is_required && !kept.contains(old);
    for dropped in catalog.policies.defaults_for(hook).into_iter().filter(is_dropped) {
        let (name, settings) = (dropped.choice.module.name(), &dropped.choice.settings);
        changed.warnings.push(format!(
            "this replaced the required {hook} policy {name}, with settings {settings}; to keep a \
             hook's other policies, use --add"
        ));
    }
    Ok(changed)
}

pub async fn set_fact(
    admission: &Admission,
    key: FactKey,
    value: String,
    expires_at: Option<Timestamp>,
) -> Result<Changed, Failure> {
    let Caller { actor, holder } = &admission.caller;
    let authority = holder.as_ref().map_or(Authority::Admin, |it| Authority::of(&it.credential));
    let (catalog, name) = (admission.replica.catalog(), key.name.clone());
    let of_mesh = catalog.facts.by_key.get(&FactKey { project: None, name: name.clone() });
    let is_hidden = of_mesh
        .is_some_and(|it| it.holds_at(clock::wall()) && !it.yields_to(Some(actor), authority));
    let command = Command::Policy(PolicyCommand::SetFact { key, value, expires_at, authority });
    let mut changed = admission.write(|_| Ok(command)).await?;
    changed.warnings.extend(is_hidden.then(|| {
        format!(
            "policies get the mesh's fact {name} in place of this one, for as long as that is set"
        )
    }));
    Ok(changed)
}

/// Checks the policies that a deploy chooses, and replicates those that came as files. Returns
/// the feature that their answers need.
pub(super) async fn prepare(
    admission: &Admission,
    deploy: &Deploy,
) -> Result<Option<Feature>, Failure> {
    let (mut digests, mut feature, mut checked) = (BTreeSet::new(), None, Vec::new());
    for spec in &deploy.services {
        for (hook, choice) in spec.settings.choices() {
            if checked.contains(&(hook, choice)) {
                continue;
            }
            checked.push((hook, choice));
            let needed = check_choice(admission, *hook, choice).await;
            let needed = needed.map_err(|it| it.kind.because(format!("{}: {it}", spec.name)))?;
            feature = feature.into_iter().chain(needed).max_by_key(|it: &Feature| it.level());
            if let Module::File { digest, .. } = choice.module {
                digests.insert(digest);
            }
        }
    }
    for digest in digests.into_iter().filter(|_| !deploy.dry_run) {
        replicate(admission, digest).await?;
    }
    Ok(feature)
}

/// Checks what only the module can tell: that it has `hook`, and takes the settings. Returns the
/// feature that its answers need.
async fn check_choice(
    admission: &Admission,
    hook: Hook,
    PolicyChoice { module, settings }: &PolicyChoice,
) -> Result<Option<Feature>, Failure> {
    let (name, digest) = (module.name(), admission.replica.catalog().policies.digest(module));
    let hooks_if_shipped = SHIPPED.iter().find(|(it, _)| *it == name).map(|(_, hooks)| *hooks);
    if digest.is_none()
        && (name == BUILT_IN || hooks_if_shipped.is_none_or(|it| !it.contains(&hook)))
    {
        // The catalog's own check says what is wrong with the name, if anything.
        return Ok(None);
    }
    let program = admission.policies.load(name, digest).await.map_err(load_failure)?;
    if !program.hooks().contains(&hook) {
        let only = text::list(program.hooks());
        return Err(FailureKind::Invalid
            .because(format!("policy `{name}` has no {hook} hook, only {only}")));
    }
    program.check_settings(hook, settings).await.map_err(|why| {
        FailureKind::Invalid
            .because(format!("invalid settings for the {hook} policy {name}: {why}"))
    })?;
    Ok(match digest {
        Some(_) => feature_of(&program),
        // Each node runs its own copy, and an older node has neither of these.
        None => ["rules", APPROVAL].contains(&name).then_some(Feature::TeamPolicies),
    })
}

fn feature_of(program: &Program) -> Option<Feature> {
    let extras = program.needs_extras().then_some(Feature::TeamPolicies);
    extras.or(program.needs_second_contract().then_some(Feature::SecondContract))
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
