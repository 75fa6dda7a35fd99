//! One order, by a challenge that any node can answer, or that the user's program does.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use instant_acme::{
    Account, AuthorizationStatus, ChallengeType, Identifier, NewOrder, Order, OrderStatus, Problem,
    RetryPolicy,
};
use mesh_core::{
    catalog::{
        Catalog, CertificateCommand, Command, Issued, KeyPair, OrderFault,
        view::certificates::{Validation, challenge_name, needs_lookup},
    },
    ids::Index,
    model::IngressSettings,
};
use mesh_gateway::tls;
use mesh_wire::peer::Settle;
use tokio::time::{sleep, timeout};

use super::{
    account::Accounts,
    added_hosts,
    authority::Authority,
    dns::Resolver,
    dns_command::{self, Record},
    renewal_info,
};
use crate::{
    catalog::{Replica, WriteError},
    net::{Alive, Net},
};

const ORDER_TIMEOUT: Duration = Duration::from_secs(120);
const POLLING: RetryPolicy = RetryPolicy::new().backoff(1.5).timeout(Duration::from_secs(50));
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);
const WRITE_RETRY: Duration = Duration::from_secs(1);
/// With a clock that is far ahead, every new certificate would seem due.
const MAX_PAUSE_AFTER_ISSUE: Duration = Duration::from_secs(2 * 86_400);

pub struct AcmeClient<'a> {
    pub replica: &'a Arc<Replica>,
    pub net: &'a Arc<Net>,
    pub alive: Alive,
    pub accounts: &'a Accounts<'a>,
}

/// An order that has been recorded.
struct Attempt<'a> {
    host: &'a str,
    validation: Validation,
    order: Index,
    directory: &'a str,
    settings: &'a IngressSettings,
    replaces: Option<&'a Issued>,
    authority: Authority,
    /// How a failure at this point would be classified.
    fault: OrderFault,
    /// What the user's program has been told to set.
    records: Vec<Record>,
}

impl AcmeClient<'_> {
    pub async fn order(&self, catalog: &Catalog, host: &str, validation: Validation) {
        let settings = &catalog.settings.ingress;
        let Some(directory) = &settings.acme_directory else { return };
        // A customer may have moved the host away since its last order. If there is no telling, the
        // order goes ahead, so that a failure is recorded.
        if needs_lookup(catalog, host, validation)
            && !added_hosts::look_up(self.replica, catalog, &[host]).await.unwrap_or(true)
        {
            return sleep(WRITE_RETRY).await;
        }
        let (after, attempts, unreachable) = catalog
            .certificates
            .hosts
            .get(host)
            .map_or((0, 0, 0), |it| (it.order, it.attempts, it.unreachable));
        // This pause applies if this node is lost. After the first such loss, retry at once.
        let pause =
            if attempts == 0 { Duration::ZERO } else { OrderFault::Refused.pause(attempts) };
        let Ok(order) =
            self.record(CertificateCommand::Begin { host: host.into(), after, pause }).await
        else {
            return sleep(WRITE_RETRY).await;
        };
        let current = catalog.certificates.hosts.get(host).and_then(|it| it.issued.as_ref());
        let mut attempt = Attempt {
            host,
            validation,
            order,
            directory,
            settings,
            replaces: current.filter(|it| it.directory == *directory),
            authority: Authority::default(),
            fault: OrderFault::Unreachable,
            records: Vec::new(),
        };
        let limit =
            ORDER_TIMEOUT + attempt.dns_command().map_or(Duration::ZERO, |_| dns_command::TIMEOUT);
        let outcome = timeout(limit, self.obtain(&mut attempt)).await;
        let outcome = match outcome.context("the certificate order timed out").flatten() {
            Ok(issued) => {
                let pause = (issued.lifetime() / 3).min(MAX_PAUSE_AFTER_ISSUE);
                CertificateCommand::Issue { host: host.into(), order, issued, pause }
            }
            Err(error) => {
                let problem = problem_in(&error);
                let fault = problem.map_or(attempt.fault, |_| OrderFault::Refused);
                let why = problem.map_or_else(|| format!("{error:#}"), describe_problem);
                let before = if fault == OrderFault::Refused { attempts } else { unreachable };
                let pause = fault.pause(before + 1).max(attempt.authority.retry_after());
                CertificateCommand::Fail { host: host.into(), order, why, pause, fault }
            }
        };
        // A certificate that is dropped for lack of a quorum would have to be ordered again.
        while let Err(WriteError::NoQuorum(_) | WriteError::Unknown(_)) =
            self.record(outcome.clone()).await
        {}
        join_all(attempt.records.into_iter().map(Record::remove)).await;
    }

    async fn record(&self, command: CertificateCommand) -> Result<Index, WriteError> {
        self.replica.write_and_reach(Command::Certificate(command)).await
    }

    async fn obtain(&self, attempt: &mut Attempt<'_>) -> Result<Issued> {
        let account =
            |is_rejected| self.accounts.get(attempt.settings, &attempt.authority, is_rejected);
        let mut order = match attempt.place_with(&account(false).await?).await {
            Err(instant_acme::Error::Api(problem)) if is_unknown_account(&problem) => {
                attempt.place_with(&account(true).await?).await?
            }
            order => order?,
        };
        attempt.fault = OrderFault::Refused;
        self.answer_challenges(attempt, &mut order).await?;
        let status = order.poll_ready(&POLLING).await;
        if !matches!(status, Ok(OrderStatus::Ready)) {
            let unexplained =
                || status.map_or_else(Into::into, |it| anyhow!("the order is {it:?}"));
            return Err(failed_challenge(&mut order).await.map_or_else(unexplained, Into::into));
        }
        let key = order.finalize().await?;
        let pair = KeyPair { chain: order.poll_certificate(&POLLING).await?, key };
        let tls::Facts { issuer, not_before, not_after } = tls::examine(&pair, attempt.host)?;
        Ok(Issued {
            pair: Arc::new(pair),
            directory: attempt.directory.into(),
            issuer,
            not_before,
            not_after,
        })
    }

    async fn answer_challenges(&self, attempt: &mut Attempt<'_>, order: &mut Order) -> Result<()> {
        let (kind, name) = match attempt.validation {
            Validation::Dns => (ChallengeType::Dns01, "DNS"),
            Validation::Http | Validation::HttpOnceItLeadsHere => (ChallengeType::Http01, "HTTP"),
        };
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let mut challenge = authorization
                .challenge(kind.clone())
                .with_context(|| format!("the certificate authority offers no {name} challenge"))?;
            let answer = match challenge.key_authorization() {
                proof if attempt.validation == Validation::Dns => proof.dns_value(),
                proof => proof.as_str().into(),
            };
            if let Some(program) = attempt.dns_command().map(String::from) {
                let resolver = Resolver::new(*attempt.settings.acme_resolver)?;
                let record = Record { program, name: challenge_name(attempt.host), text: answer };
                attempt.records.push(record.clone());
                record.publish(&resolver).await?;
            } else {
                self.publish_on_nodes(attempt, challenge.token.clone(), answer).await?;
            }
            challenge.set_ready().await?;
        }
        Ok(())
    }

    async fn publish_on_nodes(
        &self,
        attempt: &Attempt<'_>,
        token: String,
        answer: String,
    ) -> Result<()> {
        let (host, order) = (attempt.host.into(), attempt.order);
        let index =
            self.record(CertificateCommand::Challenge { host, order, token, answer }).await?;
        let mut nodes = self.alive.borrow().clone();
        nodes.insert(self.net.me);
        let settling =
            nodes.into_iter().map(|it| self.net.call(it, Settle { index }, SETTLE_TIMEOUT));
        join_all(Vec::from_iter(settling)).await;
        Ok(())
    }
}

impl Attempt<'_> {
    fn dns_command(&self) -> Option<&str> {
        self.settings.acme_dns_command.as_deref().filter(|_| self.validation == Validation::Dns)
    }

    /// Naming the certificate that it replaces exempts an order from rate limits. The authority may
    /// not know that extension, or may have had an order for that certificate already.
    async fn place_with(&self, account: &Account) -> Result<Order, instant_acme::Error> {
        let identifiers = [Identifier::Dns(self.host.into())];
        if let Some(Ok(old)) = self.replaces.map(renewal_info::identifier)
            && let Ok(order) = account.new_order(&NewOrder::new(&identifiers).replaces(old)).await
        {
            return Ok(order);
        }
        account.new_order(&NewOrder::new(&identifiers)).await
    }
}

/// The order says only that it is invalid. Its challenge says why.
async fn failed_challenge(order: &mut Order) -> Option<instant_acme::Error> {
    let mut authorizations = order.authorizations();
    let mut authorization = authorizations.next().await?.ok()?;
    let challenges = &authorization.refresh().await.ok()?.challenges;
    challenges.iter().find_map(|it| it.error.clone()).map(Into::into)
}

fn problem_in(error: &anyhow::Error) -> Option<&Problem> {
    if let instant_acme::Error::Api(problem) = error.downcast_ref()? { Some(problem) } else { None }
}

fn is_unknown_account(problem: &Problem) -> bool {
    problem.r#type.as_ref().is_some_and(|it| it.ends_with(":accountDoesNotExist"))
}

fn describe_problem(problem: &Problem) -> String {
    let kind = problem.r#type.as_deref().and_then(|it| it.rsplit(':').next()).unwrap_or("error");
    format!(
        "the certificate authority says: {} ({kind})",
        problem.detail.as_deref().unwrap_or("nothing")
    )
}
