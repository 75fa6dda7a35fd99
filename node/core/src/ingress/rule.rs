//! How the gateway handles the requests for one host and path.

use std::{fmt, sync::Arc};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, Since},
    ids::{Digest, ServiceName},
    model::{AppProtocol, ForwardAuth, RateLimit, SecretSource, Tls},
    text,
    words::words,
};

/// Each service has its own, as several may share a host.
pub fn sticky_cookie(service: &ServiceName) -> String {
    format!("meshnode_{}", Digest::of(service.to_string().as_bytes()).short())
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Rule {
    /// Empty for any.
    pub host: String,
    pub path: Path,
    /// If several of a host's rules match a request, the highest priority wins.
    pub priority: i64,
    pub schemes: Schemes,
    pub tls: Tls,
    /// Applied in order. Any step may answer the request itself.
    pub steps: Vec<Step>,
    /// `None` if the route is closed. It still matches, so that no less protected rule is used.
    pub target: Option<Target>,
    pub access_log: bool,
    /// The HTML for the gateway's own 502 and 503.
    pub error_page: Since<3, Option<Arc<str>>>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Path {
    /// A prefix of whole path segments.
    Under(String),
    /// A prefix that may end within a segment, as in Traefik.
    Prefix(String),
    Exact(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Schemes {
    Http,
    Https,
    Both,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// If absent, the task's main one.
    pub port: Option<u16>,
    pub protocol: Option<AppProtocol>,
    pub sticky_cookie: Option<String>,
    /// If the task's image exposes a lower port, that replaces `port`. Not sent to gateways.
    #[serde(skip)]
    pub yields_to_image: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// Redirects plain HTTP, by default to the same host and the mesh's port.
    RequireHttps {
        host: Option<String>,
        port: Option<u16>,
        is_permanent: bool,
    },
    /// To `[SCHEME://]HOST[:PORT]`, with the same path.
    Redirect(String),
    Allow(Vec<IpNet>),
    BasicAuth(BasicAuth),
    /// Strips the first of these that matches.
    StripPrefix(Vec<String>),
    /// An empty value removes the header.
    RequestHeaders(Vec<(String, String)>),
    ResponseHeaders(Vec<(String, String)>),
    Cors(Cors),
    MaxBody(u64),
    Login(#[serde(serialize_with = "codec::needs::<3, _, _>")] Login),
    /// Removes these headers, also where they are spelt with underscores.
    DropHeaders(#[serde(serialize_with = "codec::needs::<3, _, _>")] Vec<String>),
    RateLimit(#[serde(serialize_with = "codec::needs::<3, _, _>")] RateLimit),
    Compress(#[serde(serialize_with = "codec::needs::<3, _, _>")] Compression),
    RedirectMatching {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        pattern: String,
        replacement: String,
        is_permanent: bool,
    },
    /// Answers 503, except to these networks.
    Maintenance(#[serde(serialize_with = "codec::needs::<3, _, _>")] Vec<IpNet>),
}

/// Asks a login service about the request.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Login {
    pub at: ForwardAuth,
    /// The request's headers that the service gets. Empty for all.
    pub request_headers: Vec<String>,
    /// The cookies that the service may set when it lets a request through. `None` for all.
    pub cookies: Option<Vec<String>>,
    /// The service's tasks, as an index into a gateway's pools.
    pub pool: Option<usize>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Compression {
    /// The first is preferred.
    pub encodings: Vec<Encoding>,
    pub min_bytes: u64,
    /// Media types. If there are none, those that are known to gain from it.
    pub included: Vec<String>,
    pub excluded: Vec<String>,
}

words! {
    Encoding {
        Zstd = "zstd",
        Brotli = "br",
        Gzip = "gzip",
    }
}

impl Default for Compression {
    fn default() -> Self {
        let encodings = vec![Encoding::Zstd, Encoding::Brotli, Encoding::Gzip];
        Self { encodings, min_bytes: 1024, included: Vec::new(), excluded: Vec::new() }
    }
}

/// The pattern of [`Step::RedirectMatching`]. Its size is bounded, as every gateway keeps it.
pub fn compile_pattern(pattern: &str) -> Result<regex_lite::Regex, String> {
    let compiled = regex_lite::RegexBuilder::new(pattern).size_limit(64 << 10).build();
    compiled.map_err(|error| format!("the regular expression is invalid: {error}"))
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BasicAuth {
    pub users: SecretSource,
    pub realm: String,
    /// The task does not see the password.
    pub removes_header: bool,
    /// The header that passes the user's name to the task.
    pub user_header: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Cors {
    /// `*` is any.
    pub origins: Vec<String>,
    /// The headers of the gateway's own answer to a preflight request.
    pub preflight_headers: Vec<(String, String)>,
    pub varies: bool,
}

/// The rest of a request's `path` after `prefix`. Non-ASCII bytes may or may not be encoded.
pub fn after_prefix<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    if prefix.is_ascii() {
        return path.strip_prefix(prefix);
    }
    let mut at = 0;
    for byte in prefix.bytes() {
        let escape = path.as_bytes().get(at..at + 3).filter(|_| !byte.is_ascii());
        let is_escaped = escape.is_some_and(|it| percent_encoding::percent_decode(it).eq([byte]));
        (is_escaped || path.as_bytes().get(at) == Some(&byte)).then_some(())?;
        at += if is_escaped { 3 } else { 1 };
    }
    path.get(at..)
}

impl Path {
    pub fn text(&self) -> &str {
        let (Self::Under(text) | Self::Prefix(text) | Self::Exact(text)) = self;
        text
    }

    pub fn matches(&self, path: &str) -> bool {
        let rest = after_prefix(path, self.text());
        match self {
            Self::Under(own) if own.is_empty() => true,
            Self::Under(_) => rest.is_some_and(|it| it.is_empty() || it.starts_with('/')),
            Self::Prefix(_) => rest.is_some(),
            Self::Exact(_) => rest == Some(""),
        }
    }

    pub fn is_everything(&self) -> bool {
        !matches!(self, Self::Exact(_)) && self.text().len() <= 1
    }
}

impl Step {
    pub(super) const REQUIRE_HTTPS: Self =
        Self::RequireHttps { host: None, port: None, is_permanent: true };

    /// Whether it restricts access.
    pub fn protects(&self) -> bool {
        matches!(self, Self::Allow(_) | Self::BasicAuth(_) | Self::Login(_))
    }
}

impl Schemes {
    pub fn cover(self, is_https: bool) -> bool {
        self != if is_https { Self::Http } else { Self::Https }
    }
}

impl Rule {
    /// Identifies the rule among a service's rules, across revisions.
    pub fn key(&self) -> (&str, &Path, Schemes) {
        (&self.host, &self.path, self.schemes)
    }

    /// "shop.example/api".
    pub fn address(&self) -> String {
        let host = if self.host.is_empty() { "*" } else { &self.host };
        format!("{host}{}", self.path.text().trim_end_matches('/'))
    }

    pub fn logins(&self) -> impl Iterator<Item = &ForwardAuth> {
        self.steps.iter().filter_map(|it| match it {
            Step::Login(login) => Some(&login.at),
            _ => None,
        })
    }

    pub fn only_redirects_to_https(&self) -> bool {
        self.schemes == Schemes::Http
            && self.steps.iter().any(|step| matches!(step, Step::RequireHttps { .. }))
    }
}

/// "https://shop.example/api -> port 80 (basic auth)".
impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_https = self.tls != Tls::Off && self.schemes != Schemes::Http;
        write!(f, "{}://{} -> ", if is_https { "https" } else { "http" }, self.address())?;
        let Some(target) = &self.target else { return f.write_str("closed") };
        let redirect = |step: &Step| match step {
            Step::Redirect(origin) => Some(origin.clone()),
            _ => self.only_redirects_to_https().then(|| "https".into()),
        };
        match (self.steps.iter().find_map(redirect), target.port) {
            (Some(to), _) => write!(f, "redirect to {to}")?,
            (None, Some(port)) if target.yields_to_image => {
                write!(f, "port {port}, or a lower one that its image exposes")?
            }
            (None, None) if target.yields_to_image => f.write_str("its image's lowest port")?,
            (None, Some(port)) => write!(f, "port {port}")?,
            (None, None) => f.write_str("its main port")?,
        }
        let name = |step: &Step| match step {
            Step::RequireHttps { .. } | Step::Redirect(_) | Step::DropHeaders(_) => None,
            Step::Allow(_) => Some("allowed addresses"),
            Step::BasicAuth(_) => Some("basic auth"),
            Step::StripPrefix(_) => Some("prefix stripped"),
            Step::RequestHeaders(_) => Some("request headers"),
            Step::ResponseHeaders(_) => Some("response headers"),
            Step::Cors(_) => Some("CORS"),
            Step::MaxBody(_) => Some("body limit"),
            Step::Login(_) => Some("forward auth"),
            Step::RateLimit(_) => Some("rate limit"),
            Step::Compress(_) => Some("compression"),
            Step::RedirectMatching { .. } => Some("redirect by pattern"),
            Step::Maintenance(_) => Some("maintenance"),
        };
        let sticky = target.sticky_cookie.as_ref().map(|_| "sticky");
        match text::list(self.steps.iter().filter_map(name).chain(sticky)) {
            extras if extras.is_empty() => Ok(()),
            extras => write!(f, " ({extras})"),
        }
    }
}
