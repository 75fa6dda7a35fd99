//! Asking the authority when it wants each certificate renewed (ARI, RFC 9773). That is how it
//! announces a revocation. The answers are not recorded: a new leader asks again.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use instant_acme::{Account, CertificateIdentifier, SuggestedWindow};
use mesh_core::{
    catalog::{Catalog, Issued, KeyPair},
    time::Timestamp,
};
use mesh_os::clock;
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, pem::PemObject};

use super::{
    account::{self, Accounts},
    authority::Authority,
    next_round,
};
use crate::catalog::Replica;

const TICK: Duration = Duration::from_secs(2);
const HOSTS_PER_ROUND: usize = 16;
/// After an error, and for a certificate that has just been renewed.
const USUAL_PAUSE: Duration = Duration::from_secs(6 * 3600);
/// The bounds on the authority's `Retry-After`.
const PAUSE: (Duration, Duration) = (Duration::from_secs(60), Duration::from_secs(86_400));
const EMAIL_RETRY: Duration = Duration::from_secs(600);

/// By host.
#[derive(Default)]
pub struct Suggestions(Mutex<BTreeMap<String, Suggestion>>);

struct Suggestion {
    of: Arc<KeyPair>,
    renew_at: Option<Timestamp>,
    /// Where in the authority's window to renew, from 0 to 1.
    point: f64,
    ask_at: Instant,
}

pub fn identifier(issued: &Issued) -> Result<CertificateIdentifier<'static>> {
    let first = CertificateDer::from_pem_slice(issued.pair.chain.as_bytes())?;
    Ok(CertificateIdentifier::try_from(&first).map_err(anyhow::Error::msg)?.into_owned())
}

impl Suggestions {
    pub fn renewal_of(&self, catalog: &Catalog, host: &str) -> Option<Timestamp> {
        let all = self.0.lock();
        let (suggestion, issued) = (all.get(host)?, issued(catalog, host)?);
        suggestion.renew_at.filter(|_| Arc::ptr_eq(&suggestion.of, &issued.pair))
    }

    /// Also keeps the account's e-mail address current, since no order may be due for months.
    pub async fn keep_current(&self, replica: &Replica, accounts: &Accounts<'_>) {
        let mut refused_email = None::<(Option<String>, Instant)>;
        loop {
            let catalog = next_round(replica, TICK, |it| it.certificates.account.is_some()).await;
            let settings = &catalog.settings.ingress;
            refused_email
                .take_if(|(it, at)| *it != settings.acme_email || at.elapsed() > EMAIL_RETRY);
            if refused_email.is_none()
                && let Err(error) = accounts.update_email(settings).await
            {
                tracing::warn!("the certificate authority has not taken acme-email: {error:#}");
                refused_email = Some((settings.acme_email.clone(), Instant::now()));
            }
            let due = self.take_due(&catalog);
            if let Some(stored) = account::stored(&catalog, settings).filter(|_| !due.is_empty()) {
                let account = account::load(&stored, &Authority::default()).await;
                for (host, issued) in due {
                    self.ask(account.as_ref().ok(), host, issued).await;
                }
            }
        }
    }

    /// The certificates to ask about now. Each counts as asked, whatever comes of it.
    fn take_due<'a>(&self, catalog: &'a Catalog) -> Vec<(&'a str, &'a Issued)> {
        let (mut all, now, mut due) = (self.0.lock(), Instant::now(), Vec::new());
        all.retain(|host, _| issued(catalog, host).is_some());
        let hosts = catalog.certificates.hosts.keys();
        for (host, issued) in hosts.filter_map(|it| Some((it, issued(catalog, it)?))) {
            let new = |ask_at| Suggestion {
                of: issued.pair.clone(),
                renew_at: None,
                point: rand::random(),
                ask_at,
            };
            if !all.contains_key(host) {
                all.insert(host.clone(), new(now));
            }
            let Some(known) = all.get_mut(host) else { continue };
            if !Arc::ptr_eq(&known.of, &issued.pair) {
                // The pause ends a loop with an authority that wants every certificate renewed.
                *known = new(now + USUAL_PAUSE);
            } else if known.ask_at <= now && due.len() < HOSTS_PER_ROUND {
                known.ask_at = now + USUAL_PAUSE;
                due.push((host.as_str(), issued));
            }
        }
        due
    }

    async fn ask(&self, account: Option<&Account>, host: &str, issued: &Issued) {
        let answer = async {
            let account = account.context("the certificate authority cannot be reached")?;
            let (info, pause) = account.renewal_info(&identifier(issued)?).await?;
            let SuggestedWindow { start, end } = info.suggested_window;
            let [start, end] = [start, end].map(|it| it.unix_timestamp().max(0).unsigned_abs());
            ensure!(start <= end, "the window ends before it starts");
            Ok((Timestamp(start * 1000), Duration::from_secs(end - start), pause))
        };
        match (answer.await, self.0.lock().get_mut(host)) {
            (Ok((start, length, pause)), Some(known)) => {
                known.renew_at = Some(start + length.mul_f64(known.point));
                known.ask_at = Instant::now() + pause.clamp(PAUSE.0, PAUSE.1);
            }
            (Err(error), _) => tracing::debug!("no renewal information for {host}: {error:#}"),
            (_, None) => {}
        }
    }
}

/// The host's certificate, if it is valid and from the authority that is in use.
fn issued<'a>(catalog: &'a Catalog, host: &str) -> Option<&'a Issued> {
    let issued = catalog.certificates.hosts.get(host)?.issued.as_ref()?;
    let directory = catalog.settings.ingress.acme_directory.as_ref()?;
    Some(issued).filter(|it| it.directory == *directory && it.not_after > clock::wall())
}
