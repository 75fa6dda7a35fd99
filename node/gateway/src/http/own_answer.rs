//! The responses that the gateway makes itself.

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode,
    header::{CACHE_CONTROL, CONTENT_LENGTH, CONTENT_TYPE, RETRY_AFTER},
};
use http_body_util::{Either, Full};
use hyper::body::Body;

use super::body::Content;

const MAINTENANCE_PAGE: &str = include_str!("maintenance.html");
/// So that a crawler comes back, and does not drop the page.
const MAINTENANCE_RETRY_SECONDS: u32 = 300;

pub fn bytes(content: impl Into<Bytes>) -> Content {
    Either::Right(Either::Left(Full::new(content.into())))
}

pub fn text(status: StatusCode, text: impl Into<Bytes>) -> Response<Content> {
    let mut response = Response::new(bytes(text));
    *response.status_mut() = status;
    if !response.body().is_end_stream() {
        let media_type = HeaderValue::from_static("text/plain; charset=utf-8");
        response.headers_mut().insert(CONTENT_TYPE, media_type);
    }
    response
}

pub fn refusal(status: StatusCode, why: &str) -> Response<Content> {
    text(status, format!("{status}: {why}\n"))
}

pub fn with_text(answer: Response<()>) -> Response<Content> {
    let status = answer.status();
    let mut response =
        text(status, if status.is_success() { String::new() } else { format!("{status}\n") });
    response.headers_mut().extend(answer.into_parts().0.headers);
    response
}

pub fn maintenance() -> Response<Content> {
    let mut response = text(StatusCode::SERVICE_UNAVAILABLE, "");
    response.headers_mut().insert(RETRY_AFTER, MAINTENANCE_RETRY_SECONDS.into());
    show_page(&mut response, &Bytes::from_static(MAINTENANCE_PAGE.as_bytes()));
    response
}

fn is_own(response: &Response<Content>) -> bool {
    matches!(response.body(), Either::Right(Either::Left(_)))
}

/// Replaces the body of the gateway's own 502 or 503. A task's is left as it is.
pub fn show_page(response: &mut Response<Content>, page: &Bytes) {
    let is_outage =
        matches!(response.status(), StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE);
    if is_outage && is_own(response) {
        *response.body_mut() = bytes(page.clone());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/html; charset=utf-8"));
        headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    }
}

/// The answer to `HEAD` has the length of the body, and no body.
pub fn fit_to_head(response: &mut Response<Content>) {
    if let Some(length) = response.body().size_hint().exact().filter(|it| *it > 0) {
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
    }
    if matches!(response.body(), Either::Right(_)) {
        *response.body_mut() = bytes("");
    }
}

/// A gRPC client expects its error in `grpc-status`, with status 200 and no body.
pub fn fit_to_grpc(response: &mut Response<Content>) {
    let status = response.status();
    if matches!(response.body(), Either::Left(_)) {
        return;
    }
    let code = match status.as_u16() {
        300..=399 | 401 => 16, // UNAUTHENTICATED
        403 => 7,              // PERMISSION_DENIED
        404 => 12,             // UNIMPLEMENTED
        408 => 4,              // DEADLINE_EXCEEDED
        413 | 429 => 8,        // RESOURCE_EXHAUSTED
        502..=504 => 14,       // UNAVAILABLE
        _ => 13,               // INTERNAL
    };
    (*response.status_mut(), *response.body_mut()) = (StatusCode::OK, bytes(""));
    let (headers, reason) = (response.headers_mut(), status.canonical_reason().unwrap_or_default());
    headers.remove(CONTENT_LENGTH);
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-status", code.into());
    headers.insert("grpc-message", HeaderValue::from_static(reason));
}
