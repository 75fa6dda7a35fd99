//! Certificates: checking one, and choosing one for each handshake.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use anyhow::{Context, Result, anyhow, ensure};
use mesh_core::{catalog::KeyPair, time::Timestamp};
use parking_lot::RwLock;
use rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring::Ticketer},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};
use tokio_rustls::TlsAcceptor;
use x509_parser::time::ASN1Time;

/// A certificate's issuer and validity period.
pub struct Facts {
    pub issuer: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
}

#[expect(deprecated, reason = "the alternative, aws-lc, would add minutes of C to every build")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn load(pair: &KeyPair) -> Result<CertifiedKey> {
    let pem = |text: &'_ String| text.trim_start_matches('\u{feff}').as_bytes().to_vec();
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(&pem(&pair.chain)).collect();
    let chain =
        chain.ok().filter(|it| !it.is_empty()).context("`cert` contains no PEM certificate")?;
    let key = PrivateKeyDer::from_pem_slice(&pem(&pair.key));
    let key =
        key.ok().context("`key` contains no PEM private key, or the key is password-protected")?;
    CertifiedKey::from_der(chain, key, &provider()).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("`key` is not the key of the first certificate in `cert`")
        }
        error => anyhow!("the certificate or its key cannot be used: {error}"),
    })
}

/// Fails unless `pair` could be served for `host`, whatever the date.
pub fn examine(pair: &KeyPair, host: &str) -> Result<Facts> {
    let loaded = load(pair)?;
    let first = loaded.end_entity_cert()?;
    // Only a wildcard can match this label.
    let name = ServerName::try_from(host.replace('*', "any-label-at-all"))?;
    let covers = rustls::client::verify_server_name(&ParsedCertificate::try_from(first)?, &name);
    ensure!(covers.is_ok(), "the certificate's subject alternative names do not include {host}");
    let (_, parsed) =
        x509_parser::parse_x509_certificate(first).context("the certificate is malformed")?;
    let names = parsed.issuer().iter_organization().chain(parsed.issuer().iter_common_name());
    let issuer = names.filter_map(|it| it.as_str().ok()).collect::<Vec<_>>().join(" ");
    let time =
        |it: ASN1Time| Timestamp(u64::try_from(it.timestamp()).unwrap_or(0).saturating_mul(1000));
    Ok(Facts {
        issuer: mesh_core::text::clip(&issuer, 200),
        not_before: time(parsed.validity().not_before),
        not_after: time(parsed.validity().not_after),
    })
}

type Loaded = (Arc<KeyPair>, Arc<CertifiedKey>);

#[derive(Debug)]
pub(crate) struct Certificates {
    by_host: RwLock<HashMap<String, Loaded>>,
    /// Self-signed, so that a client is told of a wrong certificate and not of a broken connection.
    fallback: Arc<CertifiedKey>,
}

impl Certificates {
    pub fn new() -> Result<Self> {
        let made = rcgen::generate_simple_self_signed(["no-certificate.invalid".into()])?;
        let pair = KeyPair { chain: made.cert.pem(), key: made.signing_key.serialize_pem() };
        Ok(Self { by_host: RwLock::default(), fallback: Arc::new(load(&pair)?) })
    }

    /// An unusable pair leaves the previous one in place, as its two secrets are set one by one.
    pub fn change<'a>(&self, pairs: impl Iterator<Item = (&'a String, Option<&'a Arc<KeyPair>>)>) {
        for (host, pair) in pairs {
            let known = self.by_host.read().get(host).map(|(it, _)| it.clone());
            let is_valid = |it: Facts| it.not_after > mesh_os::clock::wall();
            match pair {
                None => _ = self.by_host.write().remove(host),
                Some(pair)
                    if known.is_none_or(|it| {
                        it != *pair && examine(pair, host).is_ok_and(is_valid)
                    }) =>
                {
                    let loaded = load(pair).map(|it| (host.clone(), (pair.clone(), Arc::new(it))));
                    self.by_host.write().extend(loaded);
                }
                Some(_) => {}
            }
        }
    }

    pub fn replace(&self, pairs: &BTreeMap<String, Arc<KeyPair>>) {
        self.change(pairs.iter().map(|(host, pair)| (host, Some(pair))));
        self.by_host.write().retain(|host, _| pairs.contains_key(host));
    }

    pub fn acceptor(self: Arc<Self>) -> Result<TlsAcceptor> {
        let builder = ServerConfig::builder_with_provider(provider());
        let mut config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(self);
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
        (config.ticketer, config.send_tls13_tickets) = (Ticketer::new()?, 1);
        Ok(Arc::new(config).into())
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let by_host = self.by_host.read();
        let found = match hello.server_name().map(|it| it.trim_end_matches('.')) {
            Some(host) => {
                by_host.get(host).or_else(|| by_host.get(&format!("*.{}", host.split_once('.')?.1)))
            }
            // A client that connects by IP address sends no server name.
            None => {
                by_host.iter().find(|it| it.0.parse::<std::net::IpAddr>().is_ok()).map(|it| it.1)
            }
        };
        Some(found.map_or(&self.fallback, |(_, key)| key).clone())
    }
}
