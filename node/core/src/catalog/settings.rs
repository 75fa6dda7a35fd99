//! The mesh-wide settings.

use serde::{Deserialize, Serialize};

use super::{Catalog, Rejection, Write};
use crate::{
    codec::{self, Feature, Since},
    ids::Index,
    model::{EventKind, IngressSetting, IngressSettings, RESERVED_PORTS, parse_network},
    text,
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

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Setting {
    DisableCascadingDeletion(bool),
    TimeZone(String),
    ContainerSubnet(super::Subnet),
    Ingress(#[serde(serialize_with = "codec::needs::<2, _, _>")] IngressSetting),
    EncryptTraffic(#[serde(serialize_with = "codec::needs::<2, _, _>")] bool),
    /// The leader's finding that the tunnel works between all the nodes of the catalog at `tested_at`.
    EncryptByDefault {
        #[serde(serialize_with = "codec::needs::<3, _, _>")]
        tested_at: Index,
    },
}

impl Catalog {
    pub fn encrypts_traffic(&self) -> bool {
        *self.settings.encrypt_traffic || !self.derived.encrypted.is_empty()
    }
}

impl Write {
    pub(super) fn set(&mut self, setting: &Setting) -> Result<(), Rejection> {
        let encrypts_by_default = self.catalog.has(Feature::DefaultEncryption);
        let settings = &mut self.catalog.settings;
        let message = match setting {
            Setting::DisableCascadingDeletion(value) => {
                settings.disable_cascading_deletion = *value;
                format!("disable-cascading-deletion is now {value}")
            }
            Setting::TimeZone(zone) => {
                if settings.time_zone.replace(zone.clone()).as_ref() != Some(zone) {
                    self.restart_schedules();
                }
                self.end_holds();
                format!("time-zone is now {zone}")
            }
            Setting::EncryptTraffic(value) => {
                *settings.encrypt_traffic = *value;
                *settings.encryption_declined = encrypts_by_default && !*value;
                format!("encrypt-traffic is now {value}")
            }
            Setting::EncryptByDefault { tested_at } => return self.encrypt_by_default(*tested_at),
            Setting::ContainerSubnet(subnet) => return self.set_subnet(*subnet),
            Setting::Ingress(setting) => return self.set_ingress(setting),
        };
        self.event(EventKind::Mesh, None, message);
        Ok(())
    }

    fn encrypt_by_default(&mut self, tested_at: Index) -> Result<(), Rejection> {
        let catalog = &mut self.catalog;
        if *catalog.settings.encrypt_traffic
            || *catalog.settings.encryption_declined
            || catalog.nodes.values().any(|it| it.changed_at > tested_at)
            || catalog.publisher_of_wireguard_port().is_some()
        {
            return Err(Rejection::Outdated(
                "the mesh has changed since its tunnel was tested".into(),
            ));
        }
        *catalog.settings.encrypt_traffic = true;
        self.event(EventKind::Mesh, None, "encrypt-traffic is now true, which is the default");
        Ok(())
    }

    fn set_ingress(&mut self, setting: &IngressSetting) -> Result<(), Rejection> {
        let settings = &mut self.catalog.settings.ingress;
        let before = settings.acme_directory.clone();
        let or = |value: &Option<String>, absent: &str| value.clone().unwrap_or(absent.into());
        let (key, value) = match setting {
            IngressSetting::AcmeDirectory(url) => {
                settings.acme_directory.clone_from(url);
                ("acme-directory", or(url, "off"))
            }
            IngressSetting::AcmeEmail(address) => {
                settings.acme_email.clone_from(address);
                ("acme-email", or(address, "none"))
            }
            IngressSetting::TraefikLabels(is_on) => {
                settings.traefik_labels = *is_on;
                ("traefik-labels", is_on.to_string())
            }
            IngressSetting::TrustedProxies(networks) => {
                settings.trusted_proxies.clone_from(networks);
                (
                    "trusted-proxies",
                    if networks.is_empty() { "none".into() } else { text::list(networks) },
                )
            }
            IngressSetting::HttpPort(port) => {
                settings.http_port = *port;
                ("http-port", port.to_string())
            }
            IngressSetting::HttpsPort(port) => {
                settings.https_port = *port;
                ("https-port", port.to_string())
            }
        };
        if settings.http_port == settings.https_port {
            return Err(Rejection::Invalid("http-port and https-port must differ".into()));
        }
        if settings.acme_directory != before || matches!(setting, IngressSetting::AcmeEmail(_)) {
            self.catalog.certificates.forget_failures();
        }
        self.event(EventKind::Mesh, None, format!("{key} is now {value}"));
        Ok(())
    }
}

impl IngressSetting {
    /// Nothing unless `key` is one of these settings.
    pub fn parse(key: &str, value: &str) -> Option<Result<Self, String>> {
        const MAX_BYTES: usize = 8 << 10;
        let value = value.trim();
        let is_word = !value.contains(|it: char| it.is_whitespace() || it.is_control());
        let is_none = ["", "none", "off"].contains(&value);
        let port = || {
            let port = value.parse().ok().filter(|it| *it > 0 && !RESERVED_PORTS.contains(it));
            port.ok_or("it takes a port from 1 to 65535 that is not meshnode's own".into())
        };
        let setting = match key {
            "acme-directory" if value == "off" => Ok(Self::AcmeDirectory(None)),
            "acme-directory" if is_word && value.starts_with("https://") => {
                Ok(Self::AcmeDirectory(Some(value.into())))
            }
            "acme-directory" => Err("it takes a URL that starts with https://, or off".into()),
            "acme-email" if is_none => Ok(Self::AcmeEmail(None)),
            "acme-email" if is_word && value.contains('@') => {
                Ok(Self::AcmeEmail(Some(value.into())))
            }
            "acme-email" => Err("it takes one e-mail address, or none".into()),
            "traefik-labels" => {
                value.parse().map(Self::TraefikLabels).map_err(|_| "it takes true or false".into())
            }
            "trusted-proxies" => {
                let each = value.split([',', ' ']).filter(|it| !it.is_empty() && !is_none);
                each.map(parse_network).collect::<Result<_, _>>().map(Self::TrustedProxies)
            }
            "http-port" => port().map(Self::HttpPort),
            "https-port" => port().map(Self::HttpsPort),
            _ => return None,
        };
        Some(if value.len() > MAX_BYTES { Err("it takes up to 8 KiB".into()) } else { setting })
    }
}
