//! Policy modules: storing, naming and choosing them.

use std::collections::{BTreeMap, BTreeSet};

use axum::{
    Json,
    body::Bytes,
    extract::{DefaultBodyLimit, Path, State},
    handler::Handler,
    response::Response,
};
use mesh_api::{Changed, DefaultPolicy, DefaultView, FailureKind, PolicyView, StoredModule};
use mesh_core::{
    catalog::{Catalog, Command, MeshPolicy, PolicyCommand, check::SHIPPED},
    model::AccessRole::{Admin, Deploy, Read},
    policy::{BUILT_IN, Hook, Module},
};
use mesh_policy_host::Modules;

use super::{
    Reply,
    caller::Acting,
    handles::Handle,
    openapi::{BYTES, Body, Route},
    view::Reader,
};
use crate::{admission::policies, policy::PolicyLibrary};

pub fn routes() -> Vec<Route> {
    let limit = DefaultBodyLimit::max(mesh_compose::MAX_MODULE_BYTES as usize);
    vec![
        Route::new(Read, "GET policies", list, "List the policies").lists::<PolicyView>(),
        Route::new(Admin, "GET policies/{name}", download, "Download a policy's module")
            .gives(BYTES),
        Route::new(Admin, "POST policies/{name}", add.layer(limit), "Add or replace a policy")
            .takes(BYTES)
            .gives(Body::json::<StoredModule>()),
        Route::new(Admin, "DELETE policies/{name}", remove, "Remove a policy that is not in use")
            .changes(),
        Route::new(
            Admin,
            "POST policies/{name}/undo",
            undo,
            "Put back the module that was replaced",
        )
        .changes(),
        Route::new(
            Deploy,
            "POST modules",
            store.layer(limit),
            "Upload a module for a deploy to use",
        )
        .takes(BYTES)
        .gives(Body::json::<StoredModule>()),
        Route::new(Admin, "POST default-policy", set_default, "Set a hook's default policy")
            .takes(Body::json::<DefaultPolicy>())
            .changes(),
    ]
}

async fn store(State(library): Handle<PolicyLibrary>, wasm: Bytes) -> Reply<Json<StoredModule>> {
    policies::store(&library, wasm.into()).await.map(Json)
}

async fn add(
    Acting(admission): Acting,
    Path(name): Path<String>,
    wasm: Bytes,
) -> Reply<Json<StoredModule>> {
    policies::add(&admission, name, wasm.into()).await.map(Json)
}

async fn download(
    reader: Reader,
    State(policies): Handle<PolicyLibrary>,
    Path(name): Path<String>,
) -> Reply<Vec<u8>> {
    let digest = reader.view().await.catalog.policies.added.get(&name).map(|module| module.digest);
    let digest = digest.ok_or_else(|| {
        FailureKind::NotFound.because(format!("there is no file or policy `{name}`"))
    })?;
    Ok(policies.blobs.get(digest, policies.sources()).await?)
}

async fn remove(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::RemovePolicy(name))).await.map(Json)
}

async fn undo(Acting(admission): Acting, Path(name): Path<String>) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::Policy(PolicyCommand::Undo(name)))).await.map(Json)
}

async fn list(reader: Reader, State(library): Handle<PolicyLibrary>) -> Response {
    let view = reader.view().await;
    let policies = &view.catalog.policies;
    let shipped = SHIPPED
        .iter()
        .filter(|(name, _)| !policies.added.contains_key(*name))
        .map(|(name, hooks)| (*name, library.shipped_digest(name), hooks.to_vec(), true));
    let mut added = Vec::new();
    for (name, module) in &policies.added {
        // The catalog cannot tell a WASI command, which has every hook, from a component with six.
        let hooks = library.loaded(module.digest).map_or(module.hooks.clone(), |it| it.hooks());
        added.push((name.as_str(), Some(module.digest), hooks, false));
    }
    let describe = |(name, digest, hooks, shipped): (&str, _, Vec<Hook>, _)| {
        let is_default = |hook: &Hook| {
            let all = policies.defaults_for(*hook);
            all.iter().any(|it| it.choice.is_named(name)) || name == BUILT_IN && all.is_empty()
        };
        let defaults = Hook::ALL.iter().flat_map(|hook| {
            let own =
                policies.defaults_for(*hook).into_iter().filter(|it| it.choice.is_named(name));
            own.map(|MeshPolicy { choice, is_required, projects }| DefaultView {
                hook: *hook,
                required: is_required,
                projects,
                settings: serde_json::from_str(&choice.settings).unwrap_or_default(),
            })
        });
        let users = view
            .catalog
            .services_by_name()
            .filter(|it| it.settings.choices().any(|(_, choice)| choice.is_named(name)));
        PolicyView {
            name: name.into(),
            digest,
            default_for: Hook::ALL.iter().copied().filter(is_default).collect(),
            hooks,
            shipped,
            from_file: false,
            used_by: users.map(|service| service.name.to_string()).collect(),
            defaults: defaults.collect(),
            previous_digest: policies.replaced.get(name).map(|it| it.digest),
        }
    };
    view.reply(
        shipped.chain(added).map(describe).chain(from_files(&view.catalog)).collect::<Vec<_>>(),
    )
}

/// The modules that Compose files refer to by path, each with the hooks that it is used for.
fn from_files(catalog: &Catalog) -> impl Iterator<Item = PolicyView> {
    let mut files = BTreeMap::<_, (BTreeSet<_>, BTreeSet<_>)>::new();
    for service in catalog.services_by_name() {
        for (hook, choice) in service.settings.choices() {
            let Module::File { name, digest } = &choice.module else { continue };
            let (hooks, users) = files.entry((name.clone(), *digest)).or_default();
            hooks.insert(*hook);
            users.insert(service.name.to_string());
        }
    }
    files.into_iter().map(|((name, digest), (hooks, users))| PolicyView {
        name,
        digest: Some(digest),
        hooks: hooks.into_iter().collect(),
        shipped: false,
        from_file: true,
        default_for: Vec::new(),
        defaults: Vec::new(),
        previous_digest: None,
        used_by: users.into_iter().collect(),
    })
}

async fn set_default(
    Acting(admission): Acting,
    Json(request): Json<DefaultPolicy>,
) -> Reply<Json<Changed>> {
    policies::set_default(&admission, request).await.map(Json)
}
