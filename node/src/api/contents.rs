//! Secrets and configs.

use axum::{Json, body::Bytes, extract::Path, response::Response};
use mesh_api::{Changed, ContentView};
use mesh_core::{
    catalog::{Command, state::content_user_names, view::contents::services_behind},
    model::{
        AccessRole::{Deploy, Read},
        ContentKind,
    },
};

use super::{
    Reply,
    caller::Acting,
    openapi::{BYTES, Route},
    view::Reader,
};
use crate::admission;

pub fn routes() -> Vec<Route> {
    let secrets = [
        "GET secrets",
        "POST secrets/{name}",
        "POST secrets/{name}/dry-run",
        "DELETE secrets/{name}",
    ];
    let configs = [
        "GET configs",
        "POST configs/{name}",
        "POST configs/{name}/dry-run",
        "DELETE configs/{name}",
    ];
    routes_of(ContentKind::Secret, secrets)
        .into_iter()
        .chain(routes_of(ContentKind::Config, configs))
        .collect()
}

fn routes_of(kind: ContentKind, [list, set, preview, remove]: [&'static str; 4]) -> [Route; 4] {
    let listing = move |reader| contents(kind, reader);
    let setting =
        |dry_run| move |admission, name, bytes| set_content(kind, dry_run, admission, name, bytes);
    let removing = move |admission, name| remove_content(kind, admission, name);
    [
        Route::new(Read, list, listing, "List the secrets or configs, without their content")
            .lists::<ContentView>(),
        Route::new(
            Deploy,
            set,
            setting(false),
            "Store a secret or config, and update its services",
        )
        .takes(BYTES)
        .changes(),
        Route::new(Deploy, preview, setting(true), "Preview storing a secret or config")
            .takes(BYTES)
            .changes(),
        Route::new(Deploy, remove, removing, "Remove an unused secret or config").changes(),
    ]
}

async fn contents(kind: ContentKind, reader: Reader) -> Response {
    let view = reader.view().await;
    let contents = view.catalog.contents.iter().filter(|((it, _), _)| *it == kind);
    let contents = contents.map(|(key, content)| ContentView {
        name: key.1.clone(),
        updated_at: content.updated_at,
        behind: services_behind(&view.catalog, key).map(|it| it.name.to_string()).collect(),
        used_by: content_user_names(&view.catalog, key).iter().map(|it| it.to_string()).collect(),
    });
    view.reply(contents.collect::<Vec<_>>())
}

async fn set_content(
    kind: ContentKind,
    dry_run: bool,
    Acting(admission): Acting,
    Path(name): Path<String>,
    bytes: Bytes,
) -> Reply<Json<Changed>> {
    admission::contents::set(&admission, kind, name, bytes.into(), dry_run).await.map(Json)
}

async fn remove_content(
    kind: ContentKind,
    Acting(admission): Acting,
    Path(name): Path<String>,
) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::RemoveContent { kind, name })).await.map(Json)
}
