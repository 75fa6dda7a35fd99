//! Recording the steps of an ACME order.

use std::sync::Arc;

use super::{Write, webhooks};
use crate::{
    catalog::{
        CertificateCommand, HostCertificate, Issued, OrderFault, Rejection, Result, Subject,
        refuse, reject, state,
    },
    ids::Index,
    model::{AlertKind, CatalogEvent},
    text,
};

pub fn change(write: &mut Write, command: &CertificateCommand) -> Result<()> {
    let (now, index, most) = (write.now, write.catalog.index, write.catalog.max_certificates());
    let certificates = &mut *write.catalog.certificates;
    match command {
        CertificateCommand::Register(account) => {
            certificates.account = Some(Arc::new(account.clone()))
        }
        CertificateCommand::Begin { host, after, pause } => {
            if !certificates.hosts.contains_key(host) && certificates.hosts.len() >= most {
                refuse!("the mesh keeps up to {most} certificates");
            }
            certificates.hosts.entry(host.clone()).or_default();
            certificates.orders.push_bounded(now, state::ORDERS_IN_WINDOW);
            let record = record_of(write, host, *after)?;
            (record.order, record.is_ordering, record.challenge) = (index, true, None);
            (record.attempts, record.paused_until) =
                (record.attempts.saturating_add(1), now + *pause);
        }
        CertificateCommand::Challenge { host, order, token, answer } => {
            record_of(write, host, *order)?.challenge = Some((token.clone(), answer.clone()));
        }
        CertificateCommand::Issue { host, order, issued, pause } => {
            *record_of(write, host, *order)? = HostCertificate {
                order: *order,
                issued: Some(issued.clone()),
                paused_until: now + *pause,
                ..HostCertificate::default()
            };
            let Issued { issuer, not_after, .. } = issued;
            let event = CatalogEvent::CertificateIssued(host.into(), issuer.into(), *not_after);
            write.event(None, event);
        }
        CertificateCommand::Fail { host, order, why, pause, fault } => {
            let is_unreachable = *fault == OrderFault::Unreachable;
            if is_unreachable {
                certificates.orders.pop_back();
            }
            let (record, why) = (record_of(write, host, *order)?, text::clip(why, 1024));
            record.attempts = record.attempts.saturating_sub(is_unreachable.into());
            record.unreachable =
                if is_unreachable { record.unreachable.saturating_add(1) } else { 0 };
            (record.is_ordering, record.challenge, record.paused_until) =
                (false, None, now + *pause);
            let is_first = record.failure.replace(why.clone()).is_none();
            let failed = CatalogEvent::CertificateFailed(host.into(), (&why).into());
            let alert = match &record.issued {
                Some(it) => CatalogEvent::RenewalFailed(host.into(), why.into(), it.not_after),
                None => failed.clone(),
            };
            let alert = write.message(alert);
            let cause = (Subject::Certificate(host.clone()), AlertKind::CertificateFailed);
            webhooks::alert_once(write, cause, host, None, alert);
            if is_first {
                write.event(None, failed);
            }
        }
        CertificateCommand::Retry(host) => {
            let failed = certificates.hosts.get_mut(host).filter(|it| it.failure.is_some());
            let Some(failed) = failed else {
                reject!(
                    NotFound,
                    "no order for `{host}` has failed; `meshnode ingress ls` lists the hosts"
                );
            };
            Arc::make_mut(failed).paused_until = now;
        }
        CertificateCommand::Renew(host) => {
            let record = Arc::make_mut(certificates.hosts.entry(host.clone()).or_default());
            (*record.is_requested, record.paused_until, record.failure) = (true, now, None);
            write.event(None, CatalogEvent::RenewalRequested(host.into()));
        }
        CertificateCommand::Forget(host) => drop(certificates.hosts.remove(host)),
    }
    Ok(())
}

/// The record of `host`, unless an order later than `order` has begun.
fn record_of<'a>(
    write: &'a mut Write,
    host: &str,
    order: Index,
) -> Result<&'a mut HostCertificate> {
    match write.catalog.certificates.hosts.get_mut(host) {
        Some(record) if record.order == order => Ok(Arc::make_mut(record)),
        _ => Err(Rejection::Outdated(format!("another order for {host} has begun"))),
    }
}
