//! One order, by an HTTP challenge that any node can answer.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures::future::join_all;
use instant_acme::{
    Account, AuthorizationStatus, ChallengeType, Identifier, NewAccount, NewOrder, Order,
    OrderStatus, Problem, RetryPolicy,
};
use mesh_core::{
    catalog::{self, Catalog, CertificateCommand, Command, Issued, KeyPair, OrderFault},
    ids::Index,
};
use mesh_gateway::tls;
use mesh_wire::peer::Settle;
use tokio::{
    sync::Mutex,
    time::{sleep, timeout},
};

use super::authority::Authority;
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

pub struct AcmeClient {
    replica: Arc<Replica>,
    net: Arc<Net>,
    alive: Alive,
    /// So that the first orders share one new account.
    registering: Mutex<()>,
}

/// An order that has been recorded.
struct Attempt<'a> {
    host: &'a str,
    order: Index,
    directory: &'a str,
    email: Option<&'a str>,
    authority: Authority,
}

impl AcmeClient {
    pub fn new(replica: Arc<Replica>, net: Arc<Net>, alive: Alive) -> Self {
        Self { replica, net, alive, registering: Mutex::default() }
    }

    pub async fn order(&self, catalog: &Catalog, host: &str) {
        let settings = &catalog.settings.ingress;
        let Some(directory) = &settings.acme_directory else { return };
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
        let email = settings.acme_email.as_deref();
        let attempt = Attempt { host, order, directory, email, authority: Authority::default() };
        let mut fault = OrderFault::Unreachable;
        let outcome = timeout(ORDER_TIMEOUT, self.obtain(&attempt, &mut fault)).await;
        let outcome = match outcome.context("the certificate order timed out").flatten() {
            Ok(issued) => {
                let pause = (issued.lifetime() / 3).min(MAX_PAUSE_AFTER_ISSUE);
                CertificateCommand::Issue { host: host.into(), order, issued, pause }
            }
            Err(error) => {
                let problem = problem_in(&error);
                let fault = problem.map_or(fault, |_| OrderFault::Refused);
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
    }

    async fn record(&self, command: CertificateCommand) -> Result<Index, WriteError> {
        let index = self.replica.write(Command::Certificate(command)).await?.index;
        self.replica.reach(index).await;
        Ok(index)
    }

    /// Keeps `fault` set to how a failure at that point would be classified.
    async fn obtain(&self, attempt: &Attempt<'_>, fault: &mut OrderFault) -> Result<Issued> {
        let identifiers = [Identifier::Dns(attempt.host.into())];
        let request = NewOrder::new(&identifiers);
        let mut order = match self.account(attempt, false).await?.new_order(&request).await {
            Err(instant_acme::Error::Api(problem)) if is_unknown_account(&problem) => {
                self.account(attempt, true).await?.new_order(&request).await?
            }
            order => order?,
        };
        *fault = OrderFault::Refused;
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

    async fn account(&self, attempt: &Attempt<'_>, is_rejected: bool) -> Result<Account> {
        let builder = Account::builder_with_http(Box::new(attempt.authority.clone()));
        let stored = || {
            let account = self.replica.catalog().certificates.account.clone();
            account.filter(|it| {
                it.directory == attempt.directory && it.email.as_deref() == attempt.email
            })
        };
        let rejected = stored().filter(|_| is_rejected);
        let turn = self.registering.lock().await;
        if let Some(account) = stored().filter(|it| Some(it) != rejected.as_ref()) {
            drop(turn);
            return Ok(builder
                .from_credentials(serde_json::from_str(&account.credentials)?)
                .await?);
        }
        let contact = attempt.email.map(|it| format!("mailto:{it}"));
        let contact = Vec::from_iter(contact.as_deref());
        let request = NewAccount {
            contact: &contact,
            terms_of_service_agreed: true,
            only_return_existing: false,
        };
        let (account, credentials) =
            builder.create(&request, attempt.directory.into(), None).await?;
        self.record(CertificateCommand::Register(catalog::Account {
            directory: attempt.directory.into(),
            email: attempt.email.map(String::from),
            credentials: serde_json::to_string(&credentials)?,
        }))
        .await?;
        Ok(account)
    }

    async fn answer_challenges(&self, attempt: &Attempt<'_>, order: &mut Order) -> Result<()> {
        let mut authorizations = order.authorizations();
        while let Some(mut authorization) = authorizations.next().await.transpose()? {
            if authorization.status != AuthorizationStatus::Pending {
                continue;
            }
            let challenge = authorization.challenge(ChallengeType::Http01);
            let mut challenge =
                challenge.context("the certificate authority offers no HTTP challenge")?;
            let (token, answer) =
                (challenge.token.clone(), challenge.key_authorization().as_str().into());
            let command = CertificateCommand::Challenge {
                host: attempt.host.into(),
                order: attempt.order,
                token,
                answer,
            };
            let index = self.record(command).await?;
            let mut nodes = self.alive.borrow().clone();
            nodes.insert(self.net.me);
            let settling: Vec<_> = nodes
                .into_iter()
                .map(|it| self.net.call(it, Settle { index }, SETTLE_TIMEOUT))
                .collect();
            join_all(settling).await;
            challenge.set_ready().await?;
        }
        Ok(())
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
