//! A rule's steps, made ready to run.

use std::{net::IpAddr, sync::Arc};

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Response, StatusCode,
    header::{
        ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_REQUEST_METHOD, AUTHORIZATION, HOST, LOCATION,
        ORIGIN, RETRY_AFTER, SET_COOKIE, VARY, WWW_AUTHENTICATE,
    },
    request::Parts,
};
use ipnet::IpNet;
use mesh_core::{
    ids::ServiceId,
    ingress::{self as rule, Compression, Rule},
    model::SecretSource,
};
use regex_lite::Regex;

use super::{
    auth::{Denial, Users},
    header_names::remove_spellings,
    login::{Login, Verdict},
    rate_limit::RateLimit,
};
use crate::backend::{Pool, TaskBody};

/// A header with no value is removed.
type Edits = Arc<[(HeaderName, Option<HeaderValue>)]>;

pub enum Step {
    RequireHttps {
        host: Option<String>,
        port: u16,
        is_permanent: bool,
    },
    Redirect(String),
    Allow(Vec<IpNet>),
    BasicAuth {
        users: Users,
        challenge: HeaderValue,
        removes_header: bool,
        user_header: Option<HeaderName>,
    },
    StripPrefix(Vec<String>),
    RequestHeaders(Edits),
    ResponseHeaders(Edits),
    Cors {
        origins: Vec<String>,
        preflight: Edits,
        varies: bool,
    },
    MaxBody(u64),
    Login(Login),
    DropHeaders(Vec<HeaderName>),
    RateLimit(RateLimit),
    Compress(Arc<Compression>),
    RedirectMatching {
        pattern: Regex,
        replacement: String,
        is_permanent: bool,
    },
    Maintenance(Vec<IpNet>),
}

/// What a step is made from, besides itself.
pub struct Setting<'a> {
    pub service: ServiceId,
    pub rule: &'a Rule,
    pub https_port: u16,
    /// By index into the table's pools, and the login service's port.
    pub login_pool: &'a mut dyn FnMut(usize, Option<u16>) -> Option<Arc<Pool>>,
}

/// How a step has answered a request, which then goes no further.
pub enum Answer {
    Status(Response<()>),
    Maintenance,
    LoginUnavailable,
    OfLogin(Box<Response<TaskBody>>),
}

/// The client and the requested host, as far as they can be trusted.
pub struct Origin<'a> {
    pub client: IpAddr,
    pub is_https: bool,
    /// Without the port.
    pub host: &'a str,
}

/// What the steps leave for the caller to apply.
#[derive(Default)]
pub struct Effects {
    response_headers: Vec<Edits>,
    varies_by_origin: bool,
    cookies: Vec<HeaderValue>,
    pub compression: Option<Arc<Compression>>,
    pub max_body: Option<u64>,
    pub user: Option<String>,
}

impl Effects {
    /// The first step's edits win, because the response passes through it last.
    pub fn edit_response(&self, headers: &mut HeaderMap) {
        self.response_headers.iter().rev().for_each(|edits| edit(headers, edits));
        self.cookies.iter().for_each(|it| _ = headers.append(SET_COOKIE, it.clone()));
        if self.varies_by_origin {
            headers.append(VARY, ORIGIN.into());
        }
    }
}

impl Step {
    /// `None` if the step cannot be run, as with an invalid header. Its route is then closed.
    pub fn new(step: &rule::Step, setting: &mut Setting) -> Option<Self> {
        Some(match step.clone() {
            rule::Step::RequireHttps { host, port, is_permanent } => {
                Self::RequireHttps { host, port: port.unwrap_or(setting.https_port), is_permanent }
            }
            rule::Step::Redirect(origin) => Self::Redirect(origin),
            rule::Step::Allow(networks) => Self::Allow(networks),
            rule::Step::BasicAuth(rule::BasicAuth {
                users,
                realm,
                removes_header,
                user_header,
            }) => {
                let SecretSource::Inline(users) = users else { return None };
                let realm = realm.replace('\\', "\\\\").replace('"', "\\\"");
                Self::BasicAuth {
                    users: Users::new(&users),
                    challenge: format!("Basic realm=\"{realm}\"").try_into().ok()?,
                    removes_header,
                    user_header: user_header.map(TryInto::try_into).transpose().ok()?,
                }
            }
            rule::Step::StripPrefix(prefixes) => Self::StripPrefix(prefixes),
            rule::Step::RequestHeaders(headers) => Self::RequestHeaders(edits(headers)?),
            rule::Step::ResponseHeaders(headers) => Self::ResponseHeaders(edits(headers)?),
            rule::Step::Cors(rule::Cors { origins, preflight_headers, varies }) => {
                Self::Cors { origins, preflight: edits(preflight_headers)?, varies }
            }
            rule::Step::MaxBody(bytes) => Self::MaxBody(bytes),
            rule::Step::Login(login) => {
                let pool = (setting.login_pool)(login.pool?, login.at.port)?;
                Self::Login(Login::new(login, pool)?)
            }
            rule::Step::DropHeaders(names) => Self::DropHeaders(
                names.into_iter().map(TryInto::try_into).collect::<Result<_, _>>().ok()?,
            ),
            rule::Step::RateLimit(limit) => {
                let Setting { service, rule, .. } = setting;
                Self::RateLimit(RateLimit::new((service.0, rule.address()), limit)?)
            }
            rule::Step::Compress(compression) => Self::Compress(compression.into()),
            rule::Step::RedirectMatching { pattern, replacement, is_permanent } => {
                let pattern = rule::compile_pattern(&pattern).ok()?;
                Self::RedirectMatching { pattern, replacement, is_permanent }
            }
            rule::Step::Maintenance(allowed) => Self::Maintenance(allowed),
        })
    }
}

fn edits(headers: Vec<(String, String)>) -> Option<Edits> {
    let edit = |(name, value): (String, String)| {
        let value = (!value.is_empty()).then(|| value.try_into()).transpose().ok()?;
        Some((name.try_into().ok()?, value))
    };
    headers.into_iter().map(edit).collect()
}

fn edit(headers: &mut HeaderMap, edits: &Edits) {
    for (name, value) in edits.iter() {
        match value {
            Some(value) => headers.insert(name, value.clone()),
            None => headers.remove(name),
        };
    }
}

/// Only the steps that change the request's path.
pub fn rewrite_path(steps: &[Step], request: &mut Parts) {
    for step in steps {
        if let Step::StripPrefix(prefixes) = step {
            strip_prefix(request, prefixes);
        }
    }
}

/// Returns a response if a step answers the request itself.
pub async fn run(
    steps: &[Step],
    request: &mut Parts,
    origin: &Origin<'_>,
    effects: &mut Effects,
) -> Option<Answer> {
    let target = request.uri.clone();
    let redirect_to = |request: &Parts, to: String, is_permanent| {
        let path = target.path_and_query().map(|it| it.as_str()).filter(|it| it.starts_with('/'));
        redirect(&request.method, to + path.unwrap_or("/"), is_permanent)
    };
    for step in steps {
        match step {
            Step::RequireHttps { .. } if origin.is_https => {}
            Step::RequireHttps { host, port, is_permanent } => {
                let host = host.as_deref().unwrap_or(origin.host);
                let has_port = *port == 443 || host.contains(':') && !host.ends_with(']');
                let port = if has_port { String::new() } else { format!(":{port}") };
                return Some(redirect_to(request, format!("https://{host}{port}"), *is_permanent));
            }
            Step::Redirect(to) if to.contains("://") => {
                return Some(redirect_to(request, to.clone(), true));
            }
            Step::Redirect(to) => {
                let scheme = if origin.is_https { "https" } else { "http" };
                return Some(redirect_to(request, format!("{scheme}://{to}"), true));
            }
            Step::Allow(networks) if networks.iter().any(|it| it.contains(&origin.client)) => {}
            Step::Allow(_) => return Some(answer(StatusCode::FORBIDDEN, None)),
            Step::BasicAuth { users, challenge, removes_header, user_header } => {
                let user = match Box::pin(users.check(&request.headers, origin.client)).await {
                    Ok(user) => effects.user.insert(user),
                    Err(Denial::Busy) => return Some(answer(StatusCode::TOO_MANY_REQUESTS, None)),
                    Err(Denial::Wrong) => {
                        return Some(answer(
                            StatusCode::UNAUTHORIZED,
                            Some((WWW_AUTHENTICATE, challenge.clone())),
                        ));
                    }
                };
                let removed = removes_header.then_some((AUTHORIZATION, None));
                let named = user_header.clone().map(|name| (name, user.as_str().try_into().ok()));
                edit(&mut request.headers, &removed.into_iter().chain(named).collect());
            }
            Step::StripPrefix(prefixes) => strip_prefix(request, prefixes),
            Step::RequestHeaders(edits) => edit(&mut request.headers, edits),
            Step::ResponseHeaders(edits) => effects.response_headers.push(edits.clone()),
            Step::Cors { origins, preflight, varies } => {
                let asker = request.headers.get(ORIGIN);
                let allowed =
                    origins.iter().find(|it| *it == "*" || asker.is_some_and(|asker| asker == *it));
                let allowed = allowed.map(|it| (ACCESS_CONTROL_ALLOW_ORIGIN, it.try_into().ok()));
                effects.response_headers.push(allowed.into_iter().collect());
                effects.varies_by_origin |= varies;
                let is_preflight = request.method == Method::OPTIONS
                    && request.headers.contains_key(ACCESS_CONTROL_REQUEST_METHOD);
                if is_preflight && asker.is_some() {
                    effects.response_headers.push(preflight.clone());
                    return Some(answer(StatusCode::NO_CONTENT, None));
                }
            }
            Step::MaxBody(bytes) => {
                effects.max_body = Some(effects.max_body.unwrap_or(u64::MAX).min(*bytes))
            }
            Step::Login(login) => {
                match Box::pin(login.check(request, &target, origin.is_https)).await {
                    Verdict::Allowed(cookies) => effects.cookies.extend(cookies),
                    Verdict::Denied(response) => return Some(Answer::OfLogin(response)),
                    Verdict::Unavailable => return Some(Answer::LoginUnavailable),
                }
            }
            Step::DropHeaders(names) => remove_spellings(&mut request.headers, names),
            Step::RateLimit(limit) => {
                if let Err(wait) = limit.admit(origin.client) {
                    let seconds = (wait.as_secs_f64().ceil() as u64).max(1);
                    let header = Some((RETRY_AFTER, seconds.into()));
                    return Some(answer(StatusCode::TOO_MANY_REQUESTS, header));
                }
            }
            Step::Compress(compression) => effects.compression = Some(compression.clone()),
            Step::RedirectMatching { pattern, replacement, is_permanent } => {
                let url = url_of(request, origin);
                let to = pattern.replace_all(&url, replacement);
                if to != url {
                    return Some(redirect(&request.method, to.into(), *is_permanent));
                }
            }
            Step::Maintenance(allowed) if allowed.iter().any(|it| it.contains(&origin.client)) => {}
            Step::Maintenance(_) => return Some(Answer::Maintenance),
        }
    }
    None
}

fn answer(status: StatusCode, header: Option<(HeaderName, HeaderValue)>) -> Answer {
    let mut response = Response::new(());
    *response.status_mut() = status;
    response.headers_mut().extend(header);
    Answer::Status(response)
}

fn url_of(request: &Parts, origin: &Origin) -> String {
    let scheme = if origin.is_https { "https" } else { "http" };
    let host = request.headers.get(HOST).and_then(|it| it.to_str().ok()).unwrap_or(origin.host);
    format!("{scheme}://{host}{}", request.uri)
}

/// Old clients know only 301 and 302, after which any client may turn a request into a GET.
fn redirect(method: &Method, location: String, is_permanent: bool) -> Answer {
    let status = match (matches!(*method, Method::GET | Method::HEAD), is_permanent) {
        (true, true) => StatusCode::MOVED_PERMANENTLY,
        (true, false) => StatusCode::FOUND,
        (false, true) => StatusCode::PERMANENT_REDIRECT,
        (false, false) => StatusCode::TEMPORARY_REDIRECT,
    };
    match location.try_into() {
        Ok(location) => answer(status, Some((LOCATION, location))),
        Err(_) => answer(StatusCode::BAD_REQUEST, None),
    }
}

fn strip_prefix(request: &mut Parts, prefixes: &[String]) {
    let target = request.uri.path_and_query().map_or("", |it| it.as_str());
    let Some(rest) = prefixes.iter().find_map(|it| rule::after_prefix(target, it)) else { return };
    let prefix = &target[..target.len() - rest.len()];
    let slash = if rest.starts_with('/') { "" } else { "/" };
    if let (Ok(uri), Ok(prefix)) = (format!("{slash}{rest}").try_into(), prefix.try_into()) {
        request.uri = uri;
        request.headers.insert("x-forwarded-prefix", prefix);
    }
}
