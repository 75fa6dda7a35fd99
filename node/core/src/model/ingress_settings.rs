//! The mesh's settings for the ingress and its certificates.

use std::net::{IpAddr, SocketAddr};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Port, PortMode, RESERVED_PORTS, Tls, parse_network};
use crate::codec::{self, Since};

pub const LETS_ENCRYPT: &str = "https://acme-v02.api.letsencrypt.org/directory";
const NAME_SERVER_PORT: u16 = 53;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IngressSettings {
    /// No certificate is ordered if it is absent.
    pub acme_directory: Option<String>,
    pub acme_email: Option<String>,
    pub traefik_labels: bool,
    pub trusted_proxies: Vec<IpNet>,
    pub http_port: u16,
    pub https_port: u16,
    pub acme_external_account: Since<3, Option<ExternalAccount>>,
    /// The program that sets a DNS challenge's record. Without one, the nodes answer it.
    pub acme_dns_command: Since<3, Option<String>>,
    pub(crate) acme_dns_port: Since<3, Option<u16>>,
    /// The DNS server to look hosts up at before an order, in place of the system's.
    pub acme_resolver: Since<3, Option<SocketAddr>>,
}

/// Binds the mesh's ACME account to one that the user has with the authority.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ExternalAccount {
    pub id: String,
    pub key: Vec<u8>,
}

impl IngressSettings {
    /// Where the nodes answer DNS challenges.
    pub fn acme_dns_port(&self) -> u16 {
        self.acme_dns_port.unwrap_or(NAME_SERVER_PORT)
    }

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
            acme_external_account: Since(None),
            acme_dns_command: Since(None),
            acme_dns_port: Since(None),
            acme_resolver: Since(None),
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
    AcmeExternalAccount(
        #[serde(serialize_with = "codec::needs::<3, _, _>")] Option<ExternalAccount>,
    ),
    AcmeDnsCommand(#[serde(serialize_with = "codec::needs::<3, _, _>")] Option<String>),
    AcmeDnsPort(#[serde(serialize_with = "codec::needs::<3, _, _>")] u16),
    AcmeResolver(#[serde(serialize_with = "codec::needs::<3, _, _>")] Option<SocketAddr>),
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
            "acme-eab" if is_none => Ok(Self::AcmeExternalAccount(None)),
            "acme-eab" => parse_external_account(value).map(Some).map(Self::AcmeExternalAccount),
            "acme-dns-command" if is_none => Ok(Self::AcmeDnsCommand(None)),
            "acme-dns-command" if is_word && value.starts_with('/') => {
                Ok(Self::AcmeDnsCommand(Some(value.into())))
            }
            "acme-dns-command" => {
                Err("expected a program's absolute path, with no arguments, or none".into())
            }
            "acme-dns-port" => port().map(Self::AcmeDnsPort),
            "acme-resolver" if is_none => Ok(Self::AcmeResolver(None)),
            "acme-resolver" => parse_resolver(value).map(Some).map(Self::AcmeResolver),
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

fn parse_external_account(value: &str) -> Result<ExternalAccount, String> {
    let decoded = value.rsplit_once(':').and_then(|(id, key)| {
        let key = BASE64_URL_SAFE_NO_PAD.decode(key.trim_end_matches('=')).ok()?;
        Some(ExternalAccount { id: id.into(), key })
            .filter(|it| !id.is_empty() && !it.key.is_empty())
    });
    decoded.ok_or("expected KEY_ID:HMAC_KEY, with the key in base64url, or none".into())
}

fn parse_resolver(value: &str) -> Result<SocketAddr, String> {
    let with_usual_port = |_| value.parse().map(|ip: IpAddr| (ip, NAME_SERVER_PORT).into());
    let address = value.parse().or_else(with_usual_port);
    address.map_err(|_| "expected a DNS server's IP address, with an optional port, or none".into())
}
