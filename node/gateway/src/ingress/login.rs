//! Forward authentication: asking a login service whether a request may pass.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response, Uri,
    header::{CONTENT_LENGTH, HOST, SET_COOKIE},
    request::Parts,
};
use http_body_util::{BodyExt, Limited};
use mesh_core::ingress as rule;
use tokio::time::timeout;

use super::header_names::remove_spellings;
use crate::backend::{Pool, RequestBody, Search, SendError, SendOptions, TaskBody};

const TIMEOUT: Duration = Duration::from_secs(30);
/// An approval's body is read only so that its connection can be used again.
const MAX_IGNORED_BYTES: usize = 64 << 10;

/// Authelia or oauth2-proxy would take these over the `X-Forwarded` ones, so a client could have
/// another URL checked than the one that it gets.
const OVERRIDING: [HeaderName; 5] = [
    HeaderName::from_static("x-original-url"),
    HeaderName::from_static("x-original-uri"),
    HeaderName::from_static("x-original-method"),
    HeaderName::from_static("x-authelia-url"),
    HeaderName::from_static("x-auth-request-redirect"),
];

pub struct Login {
    pool: Arc<Pool>,
    target: Uri,
    copied: Vec<HeaderName>,
    /// The client's headers that the service gets. Empty for all.
    passed: Vec<HeaderName>,
    /// `None` for all.
    cookies: Option<Vec<String>>,
}

pub enum Verdict {
    /// With the cookies that the client is to get.
    Allowed(Vec<HeaderValue>),
    /// The service's answer is the client's, such as a redirect to a login page.
    Denied(Box<Response<TaskBody>>),
    Unavailable,
}

impl Login {
    pub fn new(login: rule::Login, pool: Arc<Pool>) -> Option<Self> {
        let names =
            |all: Vec<String>| all.into_iter().map(|it| it.try_into().ok()).collect::<Option<_>>();
        Some(Self {
            pool,
            target: login.at.path.try_into().ok()?,
            copied: names(login.at.headers)?,
            passed: names(login.request_headers)?,
            cookies: login.cookies,
        })
    }

    /// `target` is what the client asked for, before any step changed it.
    pub async fn check(&self, request: &mut Parts, target: &Uri, is_https: bool) -> Verdict {
        let _in_use = self.pool.begin_use();
        let Some(response) = self.ask(self.question(request, target, is_https)).await else {
            return Verdict::Unavailable;
        };
        if !response.status().is_success() {
            return Verdict::Denied(response.into());
        }
        let (answer, body) = response.into_parts();
        let _ = timeout(TIMEOUT, Limited::new(body, MAX_IGNORED_BYTES).collect()).await;
        remove_spellings(&mut request.headers, &self.copied);
        for name in &self.copied {
            let values = answer.headers.get_all(name).into_iter();
            values.for_each(|it| _ = request.headers.append(name, it.clone()));
        }
        let cookies = answer.headers.get_all(SET_COOKIE).into_iter();
        Verdict::Allowed(cookies.filter(|it| self.may_set(it)).cloned().collect())
    }

    fn question(&self, request: &Parts, target: &Uri, is_https: bool) -> Request<RequestBody> {
        let mut headers = match self.passed.is_empty() {
            true => request.headers.clone(),
            false => self.passed_headers(&request.headers),
        };
        headers.remove(CONTENT_LENGTH);
        remove_spellings(&mut headers, &OVERRIDING);
        // Not even a trusted proxy may name another host than the one that chose the rule.
        let host = request.headers.get(HOST).cloned().unwrap_or(HeaderValue::from_static(""));
        let path = target.path_and_query().map_or("/", |it| it.as_str());
        let text = |it: &str| HeaderValue::try_from(it).unwrap_or(HeaderValue::from_static(""));
        for (name, value) in [
            ("x-forwarded-host", host),
            ("x-forwarded-method", text(request.method.as_str())),
            ("x-forwarded-proto", text(if is_https { "https" } else { "http" })),
            ("x-forwarded-uri", text(path)),
        ] {
            headers.insert(name, value);
        }
        let mut question = Request::new(RequestBody::empty());
        (*question.uri_mut(), *question.headers_mut()) = (self.target.clone(), headers);
        question
    }

    fn passed_headers(&self, all: &HeaderMap) -> HeaderMap {
        let is_passed = |name: &HeaderName| {
            name == HOST || name.as_str().starts_with("x-forwarded-") || self.passed.contains(name)
        };
        let passed = all.iter().filter(|(name, _)| is_passed(name));
        passed.map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    async fn ask(&self, mut question: Request<RequestBody>) -> Option<Response<TaskBody>> {
        let mut search = Search::new(&self.pool, None);
        loop {
            let backend = search.next().await?;
            match timeout(TIMEOUT, backend.send(question, SendOptions::default())).await.ok()? {
                Ok(answer) => return Some(answer).filter(|it| !it.status().is_informational()),
                Err(SendError::Failed(_)) => return None,
                Err(SendError::Unsent(unsent)) => question = *unsent,
            }
            search.failed(backend);
        }
    }

    fn may_set(&self, cookie: &HeaderValue) -> bool {
        let name = cookie.as_bytes().split(|it| *it == b'=').next().unwrap_or_default();
        self.cookies.as_ref().is_none_or(|all| all.iter().any(|it| it.as_bytes() == name))
    }
}
