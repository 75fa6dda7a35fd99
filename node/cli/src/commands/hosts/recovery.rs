//! Waiting until the mesh is as well as it was before a node went away.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use mesh_api::{NodeView, ServiceView, client::Client};
use mesh_core::{health::HealthState, ids::ServiceId, model::AlertKind, text};

use super::{peek, poll};
use crate::{output, progress::Progress};

/// What each service had. One that was unwell does not hold up the hosts' patching.
pub struct Baseline(BTreeMap<ServiceId, Standing>);

#[derive(Clone, Copy)]
struct Standing {
    has_all_tasks: bool,
    is_down: bool,
    /// A replica could take over from its primary.
    is_protected: bool,
}

impl Standing {
    fn of(service: &ServiceView) -> Self {
        let mut kinds = service.health.problems.iter().map(|it| it.kind);
        Self {
            has_all_tasks: service.healthy >= service.replicas
                || service.health.state == HealthState::Ok,
            is_down: kinds
                .any(|it| matches!(it, AlertKind::ServiceDown | AlertKind::RequestsFailing)),
            is_protected: service.protected,
        }
    }

    /// Completes "the service …".
    fn regression(self, before: Self) -> Option<&'static str> {
        let regressions = [
            (self.is_down && !before.is_down, "is down"),
            (before.has_all_tasks && !self.has_all_tasks, "does not have all its tasks"),
            (before.is_protected && !self.is_protected, "has no replica that could take over"),
        ];
        regressions.into_iter().find_map(|(holds, what)| holds.then_some(what))
    }
}

impl Baseline {
    pub async fn take(client: &Client) -> Result<Self> {
        let services: Vec<ServiceView> = client.get("services").await?;
        Ok(Self(services.iter().map(|it| (it.id, Standing::of(it))).collect()))
    }

    async fn awaited(&self, client: &Client, node: &NodeView) -> Option<Vec<String>> {
        let nodes: Vec<NodeView> = peek(client, "nodes").await?;
        let services: Vec<ServiceView> = peek(client, "services").await?;
        let is_back =
            |it: &NodeView| it.id == node.id && it.state == "alive" && it.engine >= node.engine;
        let absent =
            (!nodes.iter().any(is_back)).then(|| format!("node {} is not ready", node.name));
        let regressed = services.iter().filter_map(|it| {
            let what = Standing::of(it).regression(*self.0.get(&it.id)?)?;
            Some(format!("{}/{} {what}", it.project, it.name))
        });
        Some(absent.into_iter().chain(regressed).collect())
    }

    /// Returns false, and says why, if that has not happened within `limit`.
    pub async fn until_regained(&self, client: &Client, node: &NodeView, limit: Duration) -> bool {
        let (mut progress, mut last) = (Progress::new(false), "the mesh does not answer".into());
        let is_regained = async || {
            let awaited = self.awaited(client, node).await?;
            if !awaited.is_empty() {
                last = text::list(&awaited);
                progress.show(&node.name, format!("{}: waiting, because {last}", node.name));
            }
            awaited.is_empty().then_some(())
        };
        let is_regained = poll(limit, is_regained).await.is_some();
        if !is_regained {
            let (name, limit) = (&node.name, text::duration(limit));
            output::note(format_args!(
                "{name}: after {limit}, {last}; no further node was changed"
            ));
        }
        is_regained
    }
}
