//! Waiting for a command's own change to finish.

use std::{cell::RefCell, time::Duration};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, future::OptionFuture};
use mesh_api::{
    FailureKind, VERSION_HEADER, Why, client,
    client::{Client, Method},
};
use mesh_core::{
    catalog::Submission,
    ids::ServiceId,
    policy::Hook,
    status::{Ended, Follower, Goal, ServiceState, ServiceStatus, Verdict},
    text::one_line,
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::Instant,
};

use crate::{
    comparison,
    exit::{Exit, failure_kind},
    flags, output,
    progress::{CutRequests, Progress},
};

const WATCHED_AT_ONCE: usize = 64;
/// Long enough for the local daemon to be restarted.
const OUTAGE: Duration = Duration::from_secs(10);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone, Default, clap::Args)]
pub struct WaitOptions {
    /// Return once the change is recorded, without waiting for it
    #[arg(short, long)]
    pub detach: bool,
    /// Stop waiting after this long and exit 5; the change continues in the background
    #[arg(long, value_name = "T", value_parser = flags::duration)]
    pub timeout: Option<Duration>,
}

pub struct Watch {
    pub id: ServiceId,
    pub name: String,
    pub goal: Goal,
}

impl Watch {
    pub fn settled(submission: &Submission) -> Self {
        Self::of(submission, Goal::Settled)
    }

    pub fn rollout(submission: &Submission) -> Self {
        Self::of(submission, Goal::Rollout(submission.rollout))
    }

    pub fn of(submission: &Submission, goal: Goal) -> Self {
        Self { id: submission.id, name: submission.name.to_string(), goal }
    }
}

/// Waits within the `--timeout` of a whole command, and until Ctrl-C.
pub struct Waiter {
    deadline: Option<Instant>,
    interrupt: Signal,
    pub detach: bool,
    /// Whether progress may redraw the terminal.
    pub live: bool,
}

impl Waiter {
    pub fn new(options: &WaitOptions) -> Result<Self> {
        let deadline = options.timeout.map(|timeout| Instant::now() + timeout);
        let interrupt = signal(SignalKind::interrupt())?;
        Ok(Self { deadline, interrupt, detach: options.detach, live: true })
    }

    /// The result of `work`, or the exit status for a timeout or Ctrl-C.
    pub async fn until_interrupted<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Exit> {
        let timeout = OptionFuture::from(self.deadline.map(tokio::time::sleep_until));
        tokio::select! {
            biased;
            result = work => Ok(result),
            _ = self.interrupt.recv() => Err(Exit::Interrupted),
            Some(()) = timeout => Err(Exit::TimedOut),
        }
    }

    pub async fn wait(
        &mut self,
        client: &Client,
        watches: impl IntoIterator<Item = Watch>,
    ) -> Result<Exit> {
        // Collected even when detached, because callers print each change as they map it.
        let watches = Vec::from_iter(watches);
        if self.detach {
            return Ok(Exit::Done);
        }
        let (progress, exits) = (RefCell::new(Progress::new(self.live)), RefCell::new(Vec::new()));
        let waiting = RefCell::new(std::collections::BTreeMap::new());
        let each = futures::stream::iter(watches).map(async |watch| {
            let exit = follow(client, &watch, &progress, |status| {
                drop(waiting.borrow_mut().insert(watch.name.clone(), status.waiting_for.clone()))
            })
            .await?;
            waiting.borrow_mut().remove(&watch.name);
            exits.borrow_mut().push(exit);
            anyhow::Ok(())
        });
        let all = each.buffer_unordered(WATCHED_AT_ONCE).try_collect::<()>();
        let waited = self.until_interrupted(all).await;
        progress.borrow_mut().clear();
        match waited {
            Ok(finished) => finished?,
            Err(exit) => {
                for (name, reasons) in waiting.into_inner() {
                    reasons.iter().for_each(|reason| {
                        output::note(format_args!("{name} is waiting for {reason}"))
                    });
                }
                let cause = if exit == Exit::TimedOut { "timed out" } else { "interrupted" };
                output::note(format_args!("{cause}; the change continues in the background"));
                if exit == Exit::Interrupted {
                    return Ok(exit);
                }
                exits.borrow_mut().push(exit);
            }
        }
        let failures = exits.into_inner().into_iter().filter(|exit| *exit != Exit::Done);
        Ok(failures.min().unwrap_or(Exit::Done))
    }
}

async fn follow(
    client: &Client,
    watch: &Watch,
    progress: &RefCell<Progress>,
    seen: impl Fn(&ServiceStatus),
) -> Result<Exit> {
    let (mut version, mut told, name) = (None, None, &watch.name);
    let (mut follower, mut cuts) = (Follower::new(watch.goal), CutRequests::default());
    let (ended, last) = loop {
        let Some(status) = next_status(client, watch.id, &mut version).await? else {
            break match watch.goal {
                Goal::Gone => (Ended::Done, None),
                _ => (Ended::Superseded("the service was removed".into()), None),
            };
        };
        let ended = follower.ended(&status);
        for line in cuts.news(name, &status) {
            progress.borrow_mut().tell(&line, true);
        }
        if matches!(watch.goal, Goal::Rollout(id) if id == status.rollout.id) {
            for incident in &status.rollout.incidents {
                if Some(incident.number) > told {
                    told = Some(incident.number);
                    progress.borrow_mut().tell(&Progress::describe(name, incident), true);
                }
            }
        }
        match ended {
            Some(ended) => break (ended, Some(status)),
            None => progress.borrow_mut().update(name, &status),
        }
        seen(&status);
        if status.stale && !matches!(watch.goal, Goal::Gone) {
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    };
    let rollout = last.as_ref().map(|it| &it.rollout);
    let is_own = rollout.is_some_and(|it| matches!(watch.goal, Goal::Rollout(id) if id == it.id));
    let evidence = match rollout.and_then(|it| *it.verdict).filter(|_| is_own) {
        // The command's result stands even if this cannot be read.
        Some(verdict) => describe_evidence(client, watch, verdict).await.unwrap_or_default(),
        None => Vec::new(),
    };
    let (exit, text) = conclusion(watch.goal, ended, last);
    let mut progress = progress.borrow_mut();
    progress.finish(name);
    evidence.iter().for_each(|line| progress.tell(&one_line(line), exit != Exit::Done));
    progress.tell(&format!("{name}: {}", one_line(&text)), exit != Exit::Done);
    Ok(exit)
}

/// What a pass rests on, and the routes that differ.
async fn describe_evidence(
    client: &Client,
    watch: &Watch,
    verdict: Verdict,
) -> Result<Vec<String>> {
    let why: Why = client.get(&format!("why/{}", watch.id)).await?;
    let judged = why.decisions.iter().rfind(|it| it.hook == Hook::Judge);
    let reason =
        judged.filter(|_| verdict == Verdict::Passed).and_then(|it| it.answer["reason"].as_str());
    let pass = reason.map(|it| format!("{}: passed: {it}", watch.name));
    Ok(pass.into_iter().chain(why.comparison.iter().flat_map(comparison::lines)).collect())
}

/// The exit status and the final message. `last` is `None` if the service is gone.
fn conclusion(goal: Goal, ended: Ended, last: Option<ServiceStatus>) -> (Exit, String) {
    let revision = last.as_ref().map(|status| status.revision).unwrap_or_default();
    match (ended, last) {
        (Ended::Done, None) => (Exit::Done, "removed".into()),
        (Ended::Done, _) if matches!(goal, Goal::Run(_)) => (Exit::Done, "succeeded".into()),
        (Ended::Done, Some(status)) if matches!(goal, Goal::Switchover(_)) => {
            let primary = status.tasks.iter().find(|it| *it.primary == Some(true));
            let place = primary.map(|it| {
                format!("{}.{} on {}", it.service, it.slot, output::or_dash(it.node.as_ref()))
            });
            (Exit::Done, place.map_or("switched over".into(), |it| format!("the primary is {it}")))
        }
        (Ended::Done, Some(status)) => (Exit::Done, describe_success(&status)),
        (Ended::RolledBack(why), Some(it)) if it.state == ServiceState::Idle && it.replicas > 0 => {
            (Exit::RolledBack, format!("stopped: {why}"))
        }
        (Ended::RolledBack(why), _) => {
            (Exit::RolledBack, format!("rolled back to revision {revision}: {why}"))
        }
        (
            Ended::Halted(why),
            Some(ServiceStatus { state: ServiceState::Paused, project, name, .. }),
        ) if !why.contains("rollout resume") => (
            Exit::Halted,
            format!("{why}; to continue, run `meshnode rollout resume {project}/{name}`"),
        ),
        (Ended::Halted(why), _) => (Exit::Halted, why),
        (Ended::Superseded(why), _) => (Exit::Superseded, format!("superseded: {why}")),
    }
}

fn describe_success(status: &ServiceStatus) -> String {
    let ServiceStatus { project, name, state, healthy, replicas, revision, .. } = status;
    let (healthy, updated) = (format!("{healthy}/{replicas}"), status.rollout.updated);
    match status.schedule.as_ref().and_then(|it| it.next) {
        Some(next) => format!("scheduled, at revision {revision}; the next run is at {next}"),
        // `scale` and `resume` can finish while an update continues.
        None if *state == ServiceState::Updating => format!(
            "{healthy} healthy; the update to revision {revision} continues, with {updated} updated"
        ),
        None if *state == ServiceState::Paused => format!(
            "paused, {healthy} healthy, {updated} at revision {revision}; to continue, run \
             `meshnode rollout resume {project}/{name}`"
        ),
        None => format!("{state}, {healthy} at revision {revision}"),
    }
}

/// The service's status once it differs from `version`, or nothing if the service is gone.
async fn next_status(
    client: &Client,
    id: ServiceId,
    version: &mut Option<String>,
) -> Result<Option<ServiceStatus>> {
    let after = version.as_ref().map(|it| format!("?after={it}")).unwrap_or_default();
    let path = format!("services/{id}{after}");
    let mut failing_since = None;
    loop {
        let attempt = async {
            let response = client.send(Method::GET, &path, Vec::new()).await?;
            let header = response.headers().get(VERSION_HEADER);
            *version = header.and_then(|it| it.to_str().ok()).map(String::from);
            client::json(response).await
        };
        match attempt.await {
            Ok(status) => return Ok(Some(status)),
            Err(error) if failure_kind(&error) == Some(FailureKind::NotFound) => return Ok(None),
            Err(error) if failure_kind(&error) == Some(FailureKind::Refused) => return Err(error),
            Err(error) if failing_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE => {
                return Err(error.context("lost the connection to the node; the change continues"));
            }
            Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
        }
    }
}
