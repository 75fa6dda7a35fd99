//! How HTTP reaches a service: its `x-mesh.ingress` rules.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    codec::{self, Since},
    ids::ServiceName,
    text,
    words::words,
};

/// Per service.
pub const MAX_INGRESS_RULES: usize = 2000;
pub const MAX_ERROR_PAGE_BYTES: usize = 256 << 10;
const MAX_COPIED_HEADERS: usize = 64;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct IngressRule {
    /// In lower case. `*.` stands for any one label.
    pub host: String,
    /// Has no trailing slash, so it is empty for the whole host.
    pub path: String,
    /// Defaults to the task's main port.
    pub port: Option<u16>,
    pub app_protocol: Option<AppProtocol>,
    pub tls: Tls,
    /// Lines as `htpasswd` writes them.
    pub basic_auth: Option<SecretSource>,
    /// The client networks that are allowed. Empty allows all.
    #[schemars(with = "Vec<String>")]
    pub allow: Vec<IpNet>,
    /// Set on each response. An empty value removes the header.
    pub headers: BTreeMap<String, String>,
    pub strip_prefix: bool,
    /// `[SCHEME://]HOST[:PORT]` to redirect requests to, instead of passing them to a task.
    pub redirect: Option<String>,
    pub sticky: bool,
    pub max_body: Option<u64>,
    pub access_log: bool,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub forward_auth: Since<3, Option<ForwardAuth>>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub rate_limit: Since<3, Option<RateLimit>>,
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub compress: Since<3, bool>,
    /// The HTML that the gateway sends with its own 502 and 503.
    #[serde(skip_serializing_if = "Since::is_left_out_of_json")]
    pub error_page: Since<3, Option<Arc<str>>>,
}

/// A login service, which is asked about each request before it is passed on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ForwardAuth {
    pub service: ServiceName,
    /// Defaults to that service's main port.
    pub port: Option<u16>,
    /// With its query, if it has one.
    pub path: String,
    /// The headers that are copied from its answer to the request, in lower case.
    pub headers: Vec<String>,
}

/// For each client address, on each node.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RateLimit {
    pub requests: u32,
    pub per: Duration,
    /// How many requests may come at once.
    pub burst: u32,
}

/// A service that visitors are kept from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Maintenance {
    /// The client networks that still get through.
    pub allowed: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Tls {
    /// With a certificate from the mesh's ACME authority.
    #[default]
    Auto,
    Off,
    /// Both in PEM.
    Own {
        cert: SecretSource,
        key: SecretSource,
    },
    /// Like `Auto`, but by a DNS challenge, so the authority need not reach the host.
    Dns(#[serde(serialize_with = "codec::needs::<3, _, _>")] ()),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SecretSource {
    Inline(String),
    /// The name given to `secret set`. The current content is always used, so a change needs no
    /// rollout.
    Stored(String),
}

words! {
    /// What the gateway speaks to a task.
    AppProtocol {
        /// HTTP/1.1, except for gRPC requests.
        Http = "http",
        /// HTTP/2 with no TLS.
        H2c = "h2c",
    }
}

words! {
    /// The version of the PROXY protocol.
    ProxyProtocol {
        V1 = "v1",
        V2 = "v2",
    }
}

impl IngressRule {
    pub fn check(&self) -> Result<(), String> {
        check_host(&self.host)?;
        if !self.path.is_empty() {
            check_path(&self.path)?;
        }
        if self.path.ends_with('/') {
            return Err(format!("the path `{}` must not end in a slash", self.path));
        }
        if self.tls == Tls::Auto && self.host.starts_with("*.") {
            return Err(format!(
                "a certificate for the wildcard {} needs a DNS challenge; use `tls: dns`, \
                 `tls: {{cert: SECRET, key: SECRET}}`, or `tls: off`",
                self.host
            ));
        }
        if let Some(SecretSource::Inline(users)) = &self.basic_auth {
            password_hashes(users)?;
        }
        if self.error_page.as_ref().is_some_and(|it| it.len() > MAX_ERROR_PAGE_BYTES) {
            return Err(format!("an error page can have up to {} KiB", MAX_ERROR_PAGE_BYTES >> 10));
        }
        self.forward_auth.iter().try_for_each(ForwardAuth::check)?;
        self.rate_limit.iter().try_for_each(RateLimit::check)?;
        self.redirect.as_deref().map_or(Ok(()), check_origin)?;
        self.headers.iter().try_for_each(|(name, value)| check_header(name, value))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let pair = if let Tls::Own { cert, key } = &self.tls { Some([cert, key]) } else { None };
        pair.into_iter().flatten().chain(&self.basic_auth)
    }
}

impl ForwardAuth {
    pub fn check(&self) -> Result<(), String> {
        let is_plain = |it: u8| it.is_ascii_graphic() && !b"#\"<>`".contains(&it);
        if !self.path.starts_with('/') || self.path.len() > 2048 || !self.path.bytes().all(is_plain)
        {
            return Err(format!(
                "{:?} is not the path of a login service: use one such as /verify",
                text::clip(&self.path, 80)
            ));
        }
        if self.headers.len() > MAX_COPIED_HEADERS {
            return Err(format!("at most {MAX_COPIED_HEADERS} headers can be copied"));
        }
        self.headers.iter().try_for_each(|name| match name.eq_ignore_ascii_case("host") {
            true => Err("the header Host cannot be copied from a login service".into()),
            false if name.contains('*') => Err(format!("`{name}` is a pattern; list each header")),
            false => check_header(name, ""),
        })
    }
}

impl RateLimit {
    pub fn check(&self) -> Result<(), String> {
        const DAY: Duration = Duration::from_secs(86_400);
        if self.requests == 0 || self.burst == 0 {
            return Err("a rate limit of zero would refuse every request; give 1 or more".into());
        }
        if self.interval().is_zero() || self.interval().saturating_mul(self.burst) > DAY * 366 {
            return Err("a rate limit's period must be above zero, and at most a year".into());
        }
        Ok(())
    }

    /// How long a client takes to earn one more request.
    pub fn interval(&self) -> Duration {
        self.per.checked_div(self.requests).unwrap_or_default()
    }
}

/// A host as a person typed it, in the form that rules have.
pub fn normal_host(text: &str) -> String {
    text.trim().trim_end_matches('.').to_ascii_lowercase()
}

/// The wildcard that covers `host`.
pub fn wildcard_over(host: &str) -> Option<String> {
    host.split_once('.').filter(|(label, _)| *label != "*").map(|(_, rest)| format!("*.{rest}"))
}

pub fn check_host(host: &str) -> Result<(), String> {
    let is_label = |label: &str| {
        (1..=63).contains(&label.len())
            && label.bytes().all(|it| matches!(it, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_'))
    };
    let name = host.strip_prefix("*.").unwrap_or(host);
    if host.len() <= 253 && name.split('.').all(is_label) || host.parse::<IpAddr>().is_ok() {
        return Ok(());
    }
    Err(format!(
        "{:?} is not a host name: use one such as shop.example or *.shop.example, in ASCII, with \
         no scheme, port or path",
        text::clip(host, 80)
    ))
}

/// Normalizes a rule's path: `/men%C3%BC` becomes `/menü`. Escaped ASCII is left as it is, for
/// [`check_path`] to reject.
pub fn decode_path(path: &str) -> String {
    let decoded = percent_encoding::percent_decode_str(path).decode_utf8().ok();
    let ascii = |text: &str| text.bytes().filter(u8::is_ascii).count();
    let escapes = path.matches('%').count();
    decoded.filter(|it| ascii(it) + escapes * 3 == ascii(path)).map_or(path.into(), String::from)
}

/// Allows only paths that all servers interpret alike, so that no other spelling bypasses a rule.
pub fn check_path(path: &str) -> Result<(), String> {
    let is_plain = |it: char| it.is_alphanumeric() || "/-._~!$&'()+,=:@".contains(it);
    if path.starts_with('/')
        && path.len() <= 1024
        && path.chars().all(is_plain)
        && !path.contains("//")
        && !path.split('/').any(|segment| segment == "." || segment == "..")
    {
        return Ok(());
    }
    Err(format!(
        "{:?} is not a plain path: use a prefix such as /api, which matches everything under it",
        text::clip(path, 80)
    ))
}

pub fn check_origin(origin: &str) -> Result<(), String> {
    let rest = origin.strip_prefix("https://").or(origin.strip_prefix("http://")).unwrap_or(origin);
    let host = rest.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok());
    let host = host.map_or(rest, |(host, _)| host);
    check_host(host).ok().filter(|()| !host.contains(['*', ':'])).ok_or_else(|| {
        format!(
            "cannot redirect to {:?}: use a host such as www.shop.example, with an optional \
             scheme and port; the path is kept",
            text::clip(origin, 80)
        )
    })
}

pub fn check_header(name: &str, value: &str) -> Result<(), String> {
    const FRAMING: [&str; 4] = ["connection", "content-length", "transfer-encoding", "upgrade"];
    let is_token = |it: u8| it.is_ascii_alphanumeric() || b"!#$%&'*+-.^_`|~".contains(&it);
    if !(1..=256).contains(&name.len()) || !name.bytes().all(is_token) {
        return Err(format!("{:?} is not a valid header name", text::clip(name, 80)));
    }
    if FRAMING.contains(&name.to_ascii_lowercase().as_str()) {
        return Err(format!("the header {name} belongs to the connection, and cannot be set"));
    }
    if value.len() > 8192 || value.contains(|it: char| it.is_control() && it != '\t') {
        return Err(format!("the header {name} must be one line, of up to 8 KiB"));
    }
    Ok(())
}

/// An address, or a network such as `10.0.0.0/8`.
pub fn parse_network(text: &str) -> Result<IpNet, String> {
    let network = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
    network.map_err(|_| {
        format!("{:?} is not an address, or a network such as 10.0.0.0/8", text::clip(text, 80))
    })
}

/// Parses `htpasswd` lines into each user's hash. Errors never quote a hash.
pub fn password_hashes(lines: &str) -> Result<BTreeMap<&str, &str>, String> {
    const PREFIXES: [&str; 8] = ["$2y$", "$2a$", "$2b$", "$apr1$", "$1$", "$5$", "$6$", "{SHA}"];
    let lines = lines.trim_start_matches('\u{feff}').lines().map(str::trim);
    let mut users = BTreeMap::new();
    for line in lines.filter(|line| !line.is_empty() && !line.starts_with('#')) {
        let (user, hash) = line.split_once(':').ok_or("a user must be given as NAME:HASH")?;
        let is_des = hash.len() == 13
            && hash.bytes().all(|it| it.is_ascii_alphanumeric() || b"./".contains(&it));
        if !is_des && !PREFIXES.iter().any(|prefix| hash.starts_with(prefix)) {
            return Err(format!(
                "the password of {:?} is not a hash; make one with `htpasswd -nB`, and in a \
                 Compose file write each `$` as `$$`",
                text::clip(user, 80)
            ));
        }
        users.insert(user, hash);
    }
    if users.is_empty() { Err("basic authentication needs a user".into()) } else { Ok(users) }
}
