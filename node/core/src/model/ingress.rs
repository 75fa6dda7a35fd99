//! How HTTP reaches a service: its `x-mesh.ingress` rules, and the mesh's ingress settings.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Port, PortMode, RESERVED_PORTS};
use crate::{text, words::words};

/// Per service.
pub const MAX_INGRESS_RULES: usize = 2000;
pub const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";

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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IngressSettings {
    /// No certificate is ordered if it is absent.
    pub acme_directory: Option<String>,
    pub acme_email: Option<String>,
    pub traefik_labels: bool,
    pub trusted_proxies: Vec<IpNet>,
    pub http_port: u16,
    pub https_port: u16,
}

impl IngressSettings {
    /// The ports that a gateway opens for rules with these TLS settings.
    pub fn ports_for<'a>(&self, rules: impl Iterator<Item = &'a Tls>) -> Vec<Port> {
        let mut rules = rules.peekable();
        let http = rules.peek().map(|_| self.http_port);
        let https = rules.any(|tls| *tls != Tls::Off).then_some(self.https_port);
        let port = |number| Port::tcp(number, number, PortMode::Ingress);
        http.into_iter().chain(https).map(port).collect()
    }
}

impl Default for IngressSettings {
    /// A level 1 catalog implies these values, so they must never change.
    fn default() -> Self {
        Self {
            acme_directory: Some(LETS_ENCRYPT.into()),
            acme_email: None,
            traefik_labels: false,
            trusted_proxies: Vec::new(),
            http_port: 80,
            https_port: 443,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum IngressSetting {
    AcmeDirectory(Option<String>),
    AcmeEmail(Option<String>),
    TraefikLabels(bool),
    TrustedProxies(Vec<IpNet>),
    HttpPort(u16),
    HttpsPort(u16),
}

impl IngressSetting {
    /// None unless `key` is an ingress setting.
    pub fn parse(key: &str, value: &str) -> Option<Result<Self, String>> {
        const MAX_BYTES: usize = 8 << 10;
        let value = value.trim();
        let is_word = !value.contains(|it: char| it.is_whitespace() || it.is_control());
        let is_none = ["", "none", "off"].contains(&value);
        let port = || {
            let port = value.parse().ok().filter(|it| *it > 0 && !RESERVED_PORTS.contains(it));
            port.ok_or("expected a port from 1 to 65535 that meshnode does not use itself".into())
        };
        let setting = match key {
            "acme-directory" if value == "off" => Ok(Self::AcmeDirectory(None)),
            "acme-directory" if is_word && value.starts_with("https://") => {
                Ok(Self::AcmeDirectory(Some(value.into())))
            }
            "acme-directory" => Err("expected a URL that starts with https://, or off".into()),
            "acme-email" if is_none => Ok(Self::AcmeEmail(None)),
            "acme-email" if is_word && value.contains('@') => {
                Ok(Self::AcmeEmail(Some(value.into())))
            }
            "acme-email" => Err("expected one e-mail address, or none".into()),
            "traefik-labels" => {
                value.parse().map(Self::TraefikLabels).map_err(|_| "expected true or false".into())
            }
            "trusted-proxies" => {
                let each = value.split([',', ' ']).filter(|it| !it.is_empty() && !is_none);
                each.map(parse_network).collect::<Result<_, _>>().map(Self::TrustedProxies)
            }
            "http-port" => port().map(Self::HttpPort),
            "https-port" => port().map(Self::HttpsPort),
            _ => return None,
        };
        let is_too_long = value.len() > MAX_BYTES;
        Some(if is_too_long { Err("the value is longer than 8 KiB".into()) } else { setting })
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
                "no certificate can be ordered for {}, because a wildcard needs a DNS \
                 challenge; use `tls: {{cert: SECRET, key: SECRET}}`, or `tls: off`",
                self.host
            ));
        }
        if let Some(SecretSource::Inline(users)) = &self.basic_auth {
            password_hashes(users)?;
        }
        self.redirect.as_deref().map_or(Ok(()), check_origin)?;
        self.headers.iter().try_for_each(|(name, value)| check_header(name, value))
    }

    pub fn secrets(&self) -> impl Iterator<Item = &SecretSource> {
        let pair = if let Tls::Own { cert, key } = &self.tls { Some([cert, key]) } else { None };
        pair.into_iter().flatten().chain(&self.basic_auth)
    }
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
