//! Reading services.

use std::{sync::Arc, time::Duration};

use axum::{
    extract::{Path, Query},
    response::Response,
};
use mesh_api::{EventView, FailureKind, RevisionView, ServiceView, VERSION_HEADER};
use mesh_core::{
    catalog::{Catalog, Rejection},
    ids::NodeId,
    model::{AccessRole::Read, Event, Port, Service},
    status::{ServiceState, ServiceStatus, TaskStatus},
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Reply,
    openapi::{Body, Route},
    target::Target,
    view::Reader,
};
use crate::supervisor::fingerprint;

#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "it only describes an answer")]
enum Inspected {
    Service(Box<ServiceStatus>),
    Task(Box<TaskStatus>),
}

pub fn routes() -> Vec<Route> {
    vec![
        Route::new(Read, "GET services", services, "List the services")
            .query(&[("service", "string"), ("project", "string"), ("node", "string")])
            .lists::<ServiceView>(),
        Route::new(
            Read,
            "GET services/{*target}",
            inspect,
            "Inspect a service, slot or task. Pass the last `mesh-version` header as `after` to \
             wait briefly for a change",
        )
        .query(&[("after", "integer")])
        .gives(Body::json::<Inspected>()),
        Route::new(Read, "GET tasks", tasks, "List the live tasks, or with `all` the ended too")
            .query(&[
                ("service", "string"),
                ("project", "string"),
                ("node", "string"),
                ("all", "boolean"),
            ])
            .lists::<TaskStatus>(),
        Route::new(
            Read,
            "GET revisions/{*service}",
            revisions,
            "List a service's revisions, oldest first",
        )
        .lists::<RevisionView>(),
        Route::new(
            Read,
            "GET events",
            events,
            "List recent events. With `after`, wait for newer ones",
        )
        .query(&[("service", "string"), ("after", "integer")])
        .lists::<EventView>(),
    ]
}

async fn services(reader: Reader, Query(filter): Query<Filter>) -> Reply<Response> {
    let mut view = reader.view().await;
    let catalog = view.catalog.clone();
    let node = filter.check(&catalog)?;
    let summary = |it: ServiceStatus| {
        let ServiceStatus { project, name, id, state, revision, replicas, healthy, .. } = it;
        let service = &catalog.services[&id];
        let template = service.template(service.current_revision());
        let mut runs = it.schedule.iter().flat_map(|it| &it.runs);
        let is_in_service = !matches!(
            state,
            ServiceState::Deploying
                | ServiceState::Idle
                | ServiceState::Suspended
                | ServiceState::Sleeping
                | ServiceState::Waking
                | ServiceState::Removing
        );
        ServiceView {
            health: it.health.0.clone().unwrap_or_default(),
            protected: it.replication.as_ref().is_some_and(|it| it.protected),
            maintenance: service.maintenance.is_some(),
            expires_at: catalog.expiries.get(&project).map(|it| it.at),
            awaited_approval: it.rollout.awaited_approval.0.clone(),
            lacks_primary: is_in_service
                && it.replication.as_ref().is_some_and(|it| it.primary.is_none()),
            project,
            name,
            id,
            state,
            revision,
            replicas,
            healthy,
            rollout: it.rollout.state,
            stuck: it.stuck.is_some() || it.rollout.blocked,
            ports: template.networking.ports.iter().map(Port::to_string).collect(),
            runs: template.summary(),
            next_tick: it.schedule.as_ref().and_then(|it| it.next),
            last_run: runs.rfind(|it| it.ended_at.is_some()).cloned(),
        }
    };
    let is_there = |it: &Service| node.is_none() || it.tasks.values().any(|task| task.node == node);
    let only = filter.service.as_ref().map(|name| catalog.find_service(name)).transpose()?;
    let is_wanted = |it: &Service| {
        filter.covers(it) && is_there(it) && only.is_none_or(|only| only.id == it.id)
    };
    let statuses = view.statuses(is_wanted).await;
    Ok(view.reply(Vec::from_iter(statuses.into_iter().map(summary))))
}

#[derive(Deserialize)]
pub struct Filter {
    pub service: Option<String>,
    project: Option<String>,
    node: Option<String>,
    #[serde(default)]
    all: bool,
    after: Option<u64>,
}

impl Filter {
    /// Rejects an unknown project or node, and returns the node's id.
    pub fn check(&self, catalog: &Catalog) -> Reply<Option<NodeId>> {
        self.project.iter().try_for_each(|it| catalog.check_project(it))?;
        Ok(self.node.as_ref().map(|it| catalog.find_node(it)).transpose()?.map(|it| it.id))
    }

    pub fn covers(&self, service: &Service) -> bool {
        self.project.as_ref().is_none_or(|it| *it == service.name.project)
    }
}

async fn inspect(
    reader: Reader,
    Path(target): Path<String>,
    Query(filter): Query<Filter>,
) -> Reply<Response> {
    let mut view = reader.view().await;
    let found = Target::find(&view.catalog, &target)?;
    let service = view.catalog.services[&found.service].clone();
    let status = view.bare_status(&service, filter.after).await;
    view.stale = status.stale;
    let (version, status) = (fingerprint(&status), status.with_summaries(&service));
    if found.slot.is_none() && found.task.is_none() {
        let mut response = view.reply(&status);
        response.headers_mut().insert(VERSION_HEADER, version.into());
        return Ok(response);
    }
    let live = status.tasks.iter().filter(|it| it.role.is_none()).rev().chain(&status.tasks);
    let task = live.chain(status.ended_tasks.iter().rev()).find(|it| found.covers(it.slot, it.id));
    Ok(view.reply(
        task.ok_or_else(|| FailureKind::NotFound.because(format!("`{target}` has no task")))?,
    ))
}

async fn tasks(reader: Reader, Query(filter): Query<Filter>) -> Reply<Response> {
    let mut view = reader.view().await;
    let node = filter.check(&view.catalog)?;
    let target =
        filter.service.as_ref().map(|text| Target::find(&view.catalog, text)).transpose()?;
    let statuses = view
        .statuses(|it| filter.covers(it) && target.is_none_or(|target| target.service == it.id))
        .await;
    let mut tasks: Vec<_> = statuses
        .into_iter()
        .flat_map(|it| {
            it.tasks.into_iter().chain(it.ended_tasks.into_iter().filter(|_| filter.all))
        })
        .collect();
    // A replaced or abandoned task on a lost node is not live, unless the node returns.
    let is_live = |it: &TaskStatus| !it.state.has_ended() && !it.given_up;
    tasks.retain(|it| {
        (filter.all || is_live(it))
            && (node.is_none() || it.node_id == node)
            && target.is_none_or(|target| target.covers(it.slot, it.id))
    });
    Ok(view.reply(tasks))
}

async fn revisions(reader: Reader, Path(name): Path<String>) -> Reply<Response> {
    let view = reader.view().await;
    let service = view.catalog.find_service(&name)?;
    let revisions = service.revisions.iter().map(|(number, revision)| RevisionView {
        revision: *number,
        stable: revision.stable_at.is_some(),
        current: *number == service.current_revision(),
        slots: service.slots.values().filter(|it| *it == number).count() as u32,
        created_at: revision.created_at,
        changes: service
            .predecessor(*number)
            .map(|old| revision.template.differences(service.template(old)))
            .unwrap_or_default(),
        compared_with: service.predecessor(*number),
        runs: revision.template.summary(),
        actor: revision.actor.0.clone(),
        undo_target: service.undo_target() == Some(*number),
        runs_again: service.would_run_again(*number),
    });
    Ok(view.reply(revisions.collect::<Vec<_>>()))
}

async fn events(reader: Reader, Query(filter): Query<Filter>) -> Reply<Response> {
    if let Some(name) = &filter.service
        && let Err(refusal @ Rejection::Refused(_)) =
            reader.restrict(reader.replica.catalog()).find_service(name)
    {
        return Err(refusal.into());
    }

    // By name, so that a removed service's events can still be read.
    let is_wanted = |event: &Event| {
        let concerns = |wanted: &String| {
            event.service.as_ref().is_some_and(|it| it.name == *wanted || it.to_string() == *wanted)
        };
        filter.service.as_ref().is_none_or(concerns)
            && reader.credential.as_ref().is_none_or(|it| it.sees(event))
    };
    let is_new = |event: &&Arc<Event>| Some(event.number) > filter.after;
    if filter.after.is_some() {
        let mut catalogs = reader.replica.subscribe();
        let news = catalogs.wait_for(|it| {
            it.catalog.events.iter().rev().take_while(is_new).any(|it| is_wanted(it))
        });
        let _ = tokio::time::timeout(Duration::from_secs(30), news).await;
    }
    let view = reader.view().await;
    let events = view.catalog.events.iter().filter(is_new).filter(|it| is_wanted(it));
    let events = events.map(|event| EventView {
        number: event.number,
        at: event.at,
        kind: event.kind.to_string(),
        project: event.project().map(String::from),
        service: event.service.as_ref().map(|name| name.name.clone()),
        message: event.message.to_string(),
        actor: event.actor.0.clone(),
    });
    Ok(view.reply(events.collect::<Vec<_>>()))
}
