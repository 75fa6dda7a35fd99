//! Keeping a page and its assets together while two revisions serve.
//!
//! A page names its scripts by their hashes, and the next request may reach a revision that has
//! others. So a missing asset is asked of the other revisions, which needs no cookie.

use std::{sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE, request::Parts};
use mesh_core::{ids::RevisionNo, signals::asset_extension};
use tokio::time::timeout;

use super::{Backend, Pool, RequestBody, SendOptions, TaskBody};

/// How many other revisions are asked.
const MAX_LENDERS: usize = 3;
/// For all of them. The client gets the first revision's answer after this.
const TIMEOUT: Duration = Duration::from_secs(5);

/// Whether the request is for a script, a style, a font or an image.
pub fn is_asset(request: &Parts) -> bool {
    let is_named_so = || asset_extension(request.uri.path()).is_some();
    matches!(request.method, Method::GET | Method::HEAD)
        && match request.headers.get("sec-fetch-dest").map(|it| it.as_bytes()) {
            Some(b"script" | b"worker" | b"style" | b"font" | b"image") => true,
            // A page can have a name such as `Node.js`.
            Some(b"document") => false,
            _ => is_named_so(),
        }
}

/// The server of a single-page application answers any unknown path with its page, and not 404.
pub fn is_missing(request: &Parts, response: &Response<TaskBody>) -> bool {
    let media_type = response.headers().get(CONTENT_TYPE);
    let is_page = media_type.is_some_and(|it| it.as_bytes().starts_with(b"text/html"));
    response.status() == StatusCode::NOT_FOUND
        || response.status() == StatusCode::OK
            && is_page
            && asset_extension(request.uri.path()).is_some()
}

pub fn has_file(request: &Parts, response: &Response<TaskBody>) -> bool {
    let status = response.status();
    (status.is_success() || status == StatusCode::NOT_MODIFIED) && !is_missing(request, response)
}

/// The answer of a revision besides `asked` that has the file.
pub async fn borrow(pool: &Pool, request: &Parts, asked: RevisionNo) -> Option<Response<TaskBody>> {
    timeout(TIMEOUT, ask_others(pool, request, asked)).await.ok()?
}

async fn ask_others(pool: &Pool, request: &Parts, asked: RevisionNo) -> Option<Response<TaskBody>> {
    let mut lenders = Vec::<Arc<Backend>>::clone(&pool.members().backends);
    lenders.retain(|it| it.task.revision != asked && !it.is_down());
    let turn = rand::random_range(..lenders.len().max(1));
    lenders.rotate_left(turn);
    let mut revisions = 0;
    while revisions < MAX_LENDERS
        && let Some(lender) = lenders.pop()
    {
        let copy = Request::from_parts(request.clone(), RequestBody::empty());
        // If this task has just been withdrawn, another of its revision may still answer.
        let Ok(response) = lender.send(copy, SendOptions::default()).await else { continue };
        if has_file(request, &response) {
            return Some(response);
        }
        lenders.retain(|it| it.task.revision != lender.task.revision);
        revisions += 1;
    }
    None
}
