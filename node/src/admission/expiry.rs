//! Removing the projects that have expired. The leader does what `rm -p` would, so the `on-delete`
//! and `admit` policies are asked, and then deletes the project's own data.

use std::{collections::BTreeMap, time::Duration};

use futures::future::join_all;
use mesh_api::Failure;
use mesh_core::catalog::{Command, Expiry, ExpiryCommand, view::previews};
use mesh_os::clock;
use tokio::time::{Instant, sleep};

use super::{Admission, Caller, removal, volumes::deletion};
use crate::catalog::{proposal, write_deadline};

const TICK: Duration = Duration::from_secs(1);
const RETRY_PAUSE: Duration = Duration::from_secs(30);
const PROJECTS_AT_ONCE: usize = 8;

pub async fn keep_removing(admission: Admission) {
    let admission = &admission.on_behalf_of(Caller { actor: "expiry".into(), holder: None });
    let (replica, mut failed_at) = (&admission.replica, BTreeMap::<String, Instant>::new());
    let mut catalogs = replica.subscribe();
    while catalogs.wait_for(|it| !it.catalog.expiries.is_empty()).await.is_ok()
        && replica.until_leading().await
    {
        sleep(TICK).await;
        failed_at.retain(|_, at| at.elapsed() < RETRY_PAUSE);
        let (catalog, now) = (replica.catalog(), clock::wall());
        let due = catalog.expiries.iter().filter(|(project, it)| {
            let is_due = match it.has_expired {
                true => catalog.services_of(project).next().is_none(),
                false => it.at <= now,
            };
            is_due && !failed_at.contains_key(*project) && replica.leads_a_quorum()
        });
        let steps = due.take(PROJECTS_AT_ONCE).map(|(project, it)| advance(admission, project, it));
        let failed = join_all(Vec::from_iter(steps)).await.into_iter().flatten();
        failed_at.extend(failed.map(|project| (project, Instant::now())));
    }
}

/// Returns `project` if the step has failed.
async fn advance(admission: &Admission, project: &str, expiry: &Expiry) -> Option<String> {
    let done = match expiry.has_expired {
        false => remove_services(admission, project, expiry).await,
        true => delete_data(admission, project).await,
    };
    let why = mesh_core::text::one_line(&done.err()?.error);
    let catalog = admission.replica.catalog();
    // A deploy that came first is no failure.
    let known = catalog.expiries.get(project).filter(|it| it.at == expiry.at)?;
    if known.failure.as_ref() != Some(&mesh_core::text::clip(&why, 1024)) {
        let _ = admission
            .replica
            .write(Command::Expiry(project.into(), ExpiryCommand::Fail(why)))
            .await;
    }
    Some(project.into())
}

async fn remove_services(
    admission: &Admission,
    project: &str,
    expiry: &Expiry,
) -> Result<(), Failure> {
    let catalog = admission.replica.fresh(write_deadline()).await?;
    let (named, cascade, force) =
        (catalog.services_of(project).map(|it| it.id).collect(), false, false);
    let order = removal::decide(admission, &catalog, named, cascade, force, None).await?;
    let command = Command::Expiry(project.into(), ExpiryCommand::Begin { at: expiry.at, order });
    admission.commit_late(admission.check(&catalog, proposal(command)).await?).await.map(drop)
}

async fn delete_data(admission: &Admission, project: &str) -> Result<(), Failure> {
    deletion::remove_of_project(admission, project, false).await?;
    for (kind, name) in previews::own_contents(&admission.replica.catalog(), project) {
        admission.write(|_| Ok(Command::RemoveContent { kind, name })).await?;
    }
    admission.write(|_| Ok(Command::Expiry(project.into(), ExpiryCommand::Finish))).await.map(drop)
}
