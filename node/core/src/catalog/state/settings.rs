//! The mesh-wide settings.

use serde::{Deserialize, Serialize};

use crate::{
    codec::Since,
    model::{IngressSetting, IngressSettings, RESERVED_PORTS, parse_network},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct MeshSettings {
    pub disable_cascading_deletion: bool,
    /// An IANA name; UTC if absent.
    pub time_zone: Option<String>,
    pub ingress: Since<2, IngressSettings>,
    pub encrypt_traffic: Since<2, bool>,
    /// An admin has turned encryption off since it became the default, so it stays off.
    pub encryption_declined: Since<3, bool>,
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
        Some(if value.len() > MAX_BYTES {
            Err("the value is longer than 8 KiB".into())
        } else {
            setting
        })
    }
}
