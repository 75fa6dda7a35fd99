//! One request, from its head to its response's.

use std::{
    borrow::Cow,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use http::{
    HeaderValue, Method, Request, Response, StatusCode, Version, header::CONNECTION, request::Parts,
};
use http_body_util::Either;

use super::{
    access_log::Entry,
    body::{Content, ResponseBody},
    client::{Client, OpenRequest},
    compress,
    forward::{self, Forwarding},
    headers,
    own_answer::{self, refusal, text},
};
use crate::{
    backend::ClientBody,
    ingress::{self, Answer, Effects, NoRoute, Origin, Route},
    observe::Sample,
    routing::{Purpose, Routing},
};

const CHALLENGES: &str = "/.well-known/acme-challenge/";

pub async fn respond(
    open: OpenRequest,
    request: Request<Option<ClientBody>>,
) -> Response<ResponseBody> {
    let (client, (head, body), mut log_entry) = (&open.client, request.into_parts(), None);
    let (version, has_body) = (head.version, body.is_some());
    let (is_head, is_grpc) = (head.method == Method::HEAD, forward::is_grpc(&head));
    let mut response = match open.is_admitted() {
        true => answer(client, head, body, &mut log_entry).await,
        false => refusal(StatusCode::TOO_MANY_REQUESTS, "too many open requests from this address"),
    };
    if is_grpc {
        own_answer::fit_to_grpc(&mut response);
    } else if is_head {
        own_answer::fit_to_head(&mut response);
    }
    let is_tunnel = response.status() == StatusCode::SWITCHING_PROTOCOLS;
    client.activity.note_upload(has_body && !is_tunnel && version < Version::HTTP_2);
    *response.version_mut() = Version::HTTP_11;
    if client.shared.is_retiring.load(Relaxed) && version < Version::HTTP_2 {
        response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    }
    response.map(|content| ResponseBody::new(content, log_entry, open))
}

async fn answer(
    client: &Arc<Client>,
    mut head: Parts,
    body: Option<ClientBody>,
    log_entry: &mut Option<Box<Entry>>,
) -> Response<Content> {
    let began = Instant::now();
    let Ok(authority) = headers::authority(&head) else {
        return refusal(StatusCode::BAD_REQUEST, "the request must have exactly one valid host");
    };
    if head.method == Method::CONNECT {
        return refusal(StatusCode::NOT_IMPLEMENTED, "CONNECT is not supported");
    }
    let host = plain_host(authority.as_ref().map_or("", |it| it.host()));
    let (version, upgrade, is_grpc) =
        (head.version, headers::upgrade(&head), forward::is_grpc(&head));
    // Drop the routing table before any wait, so that slow requests do not keep old tables alive.
    let (origin, route) = {
        let routing = client.shared.routing();
        let (address, is_https) = headers::prepare(&mut head, client, &routing);
        let origin = Origin { client: address, is_https, host: &host };
        match find_route(client, &routing, &origin, head.uri.path()) {
            Ok(route) => (origin, route),
            Err(response) => return *response,
        }
    };
    let new_entry = |log| Box::new(Entry::new(log, &head, version, origin.client, &host));
    *log_entry = route.access_log.clone().map(new_entry);

    let mut effects = Effects::default();
    let anonymous_uri = Sample::is_anonymous_read(&head).then(|| head.uri.clone());
    let mut count = Count { route: &route, began, status: None };
    let answer = ingress::run(&route.steps, &mut head, &origin, &mut effects).await;
    let encoding = effects.compression.as_ref().and_then(|it| compress::negotiate(it, &head));
    let mut response = match (answer, &route.pool) {
        (Some(answer), _) => from_step(answer),
        (None, None) => refusal(StatusCode::SERVICE_UNAVAILABLE, "this route is closed"),
        (None, Some(pool)) => {
            let forwarding = Forwarding {
                client,
                address: origin.client,
                pool,
                observer: &route.observer,
                anonymous_uri,
                upgrade,
                is_grpc,
                is_https: origin.is_https,
                sticky_cookie: route.sticky_cookie.as_deref(),
                max_body: effects.max_body.unwrap_or(u64::MAX),
            };
            forwarding.send(head, body).await
        }
    };
    route.error_page.iter().for_each(|page| own_answer::show_page(&mut response, page));
    effects.edit_response(response.headers_mut());
    count.status = Some(response.status());
    if let Some(entry) = log_entry {
        (entry.status, entry.user) = (count.status, effects.user);
        if let Either::Left(Either::Left(body)) = response.body() {
            entry.task = Some(body.backend().task.id);
        }
    }
    let Some(rule) = effects.compression else { return response };
    let (mut head, content) = response.into_parts();
    let content = match content {
        Either::Left(Either::Left(it)) => {
            Either::Left(compress::apply(&rule, encoding, &mut head, it))
        }
        own => own,
    };
    Response::from_parts(head, content)
}

fn from_step(answer: Answer) -> Response<Content> {
    match answer {
        Answer::Status(response) => own_answer::with_text(response),
        Answer::Maintenance => own_answer::maintenance(),
        Answer::LoginUnavailable => {
            refusal(StatusCode::SERVICE_UNAVAILABLE, "the login service does not answer")
        }
        Answer::OfLogin(mut response) => {
            headers::remove_hop_by_hop(response.headers_mut());
            response.map(|body| Either::Right(Either::Right(body)))
        }
    }
}

fn plain_host(host: &str) -> Cow<'_, str> {
    let host = host.trim_end_matches('.');
    if host.bytes().any(|it| it.is_ascii_uppercase()) {
        host.to_ascii_lowercase().into()
    } else {
        host.into()
    }
}

/// The error is the response to send instead.
fn find_route(
    client: &Client,
    routing: &Routing,
    origin: &Origin,
    path: &str,
) -> Result<Arc<Route>, Box<Response<Content>>> {
    let found = match routing.listeners.get(&client.listener) {
        Some(Purpose::Http(route)) => Ok(route),
        Some(Purpose::Ingress { .. }) => {
            if let Some(answer) =
                path.strip_prefix(CHALLENGES).and_then(|it| routing.challenges.get(it))
            {
                return Err(text(StatusCode::OK, answer.clone()).into());
            }
            routing.hosts.find(
                origin.host.trim_matches(['[', ']']),
                path,
                client.is_tls,
                origin.is_https,
            )
        }
        _ => Err(NoRoute::Unknown),
    };
    found.cloned().map_err(|why| {
        client.shared.unrouted.fetch_add(1, Relaxed);
        Box::new(match why {
            NoRoute::Unknown => refusal(StatusCode::NOT_FOUND, "no service has this host and path"),
            NoRoute::Ambiguous => refusal(StatusCode::BAD_REQUEST, "the path is ambiguous"),
        })
    })
}

/// Counts a request among its service's, as abandoned if it is dropped without a status.
struct Count<'a> {
    route: &'a Route,
    began: Instant,
    status: Option<StatusCode>,
}

impl Drop for Count<'_> {
    fn drop(&mut self) {
        let mut responses = self.route.responses.lock();
        match self.status {
            Some(status) => responses.record(status.as_u16(), self.began.elapsed()),
            None => *responses.abandoned += 1,
        }
    }
}
