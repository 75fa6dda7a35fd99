//! The nodes' measured load, for `placement`. It is not in the catalog, so the planner cannot add
//! it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::future::join_all;
use mesh_core::{catalog::Catalog, codec::Feature, ids::NodeId, policy::Context};
use mesh_wire::peer::{Load, ReadLoad};
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::Instant};

use crate::net::Net;

/// A node that is slower has no load in the question.
const TIMEOUT: Duration = Duration::from_millis(300);
const KEPT: Duration = Duration::from_secs(5);

/// The latest readings, shared by all of this node's supervisors.
#[derive(Default)]
pub struct Loads(Mutex<Option<(Instant, BTreeMap<NodeId, Load>)>>);

impl Loads {
    /// Adds `load` to each of the `nodes` in `context.extra`.
    pub async fn add_to(&self, context: &mut Context, catalog: &Catalog, net: &Arc<Net>) {
        let Ok(mut extra) = serde_json::from_str::<Value>(&context.extra) else { return };
        for (id, load) in self.read(catalog, net).await {
            if let Some(node) = extra["nodes"].get_mut(catalog.node_name(id)) {
                node["load"] = json!(load);
            }
        }
        context.extra = extra.to_string();
    }

    async fn read(&self, catalog: &Catalog, net: &Arc<Net>) -> BTreeMap<NodeId, Load> {
        let mut latest = self.0.lock().await;
        if let Some((_, loads)) = latest.as_ref().filter(|(at, _)| at.elapsed() < KEPT) {
            return loads.clone();
        }
        let nodes = catalog
            .nodes
            .values()
            .filter(|it| !it.is_lost() && it.profile.supports(Feature::TeamPolicies));
        let ask = async |id| Some((id, net.call(id, ReadLoad {}, TIMEOUT).await.ok()??));
        let loads = join_all(Vec::from_iter(nodes.map(|it| it.id)).into_iter().map(ask)).await;
        latest.insert((Instant::now(), loads.into_iter().flatten().collect())).1.clone()
    }
}
