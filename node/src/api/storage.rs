//! Secrets and configs.

use axum::{Json, body::Bytes, extract::Path, response::Response};
use mesh_api::{Changed, ContentView};
use mesh_core::model::AccessRole::{Admin, Read};
use mesh_core::{catalog::Command, model::ContentKind};

use super::{
    Reply,
    caller::Acting,
    openapi::{BYTES, Route},
    view::Reader,
};

pub fn routes() -> Vec<Route> {
    let of_kind = |kind, [list, set, preview, remove]: [&'static str; 4]| {
        [
            Route::new(
                Read,
                list,
                move |node| contents(kind, node),
                "List them, without their content",
            )
            .lists::<ContentView>(),
            Route::new(
                Admin,
                set,
                move |node, name, bytes| set_content(kind, false, node, name, bytes),
                "Store one, and update its users",
            )
            .takes(BYTES)
            .changes(),
            Route::new(
                Admin,
                preview,
                move |node, name, bytes| set_content(kind, true, node, name, bytes),
                "What storing it would do",
            )
            .takes(BYTES)
            .changes(),
            Route::new(
                Admin,
                remove,
                move |node, name| remove_content(kind, node, name),
                "Remove one that is not in use",
            )
            .changes(),
        ]
    };
    let mut routes = Vec::new();
    routes.extend(of_kind(
        ContentKind::Secret,
        [
            "GET secrets",
            "POST secrets/{name}",
            "POST secrets/{name}/dry-run",
            "DELETE secrets/{name}",
        ],
    ));
    routes.extend(of_kind(
        ContentKind::Config,
        [
            "GET configs",
            "POST configs/{name}",
            "POST configs/{name}/dry-run",
            "DELETE configs/{name}",
        ],
    ));
    routes
}

async fn contents(kind: ContentKind, reader: Reader) -> Response {
    let view = reader.view().await;
    let contents = view.catalog.contents.iter().filter(|((it, _), _)| *it == kind);
    let contents = contents.map(|(key, content)| ContentView {
        name: key.1.clone(),
        updated_at: content.updated_at,
        behind: view.catalog.services_behind(key).map(|it| it.name.to_string()).collect(),
        used_by: view.catalog.content_user_names(key).iter().map(ToString::to_string).collect(),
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
    admission.set_content(kind, name, bytes.into(), dry_run).await.map(Json)
}

async fn remove_content(
    kind: ContentKind,
    Acting(admission): Acting,
    Path(name): Path<String>,
) -> Reply<Json<Changed>> {
    admission.write(|_| Ok(Command::RemoveContent { kind, name })).await.map(Json)
}
