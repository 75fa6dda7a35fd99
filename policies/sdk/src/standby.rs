//! The standby copies and the replicas that `on-node-lost` is told of, in `context.extra`.

use std::time::Duration;

use serde_json::Value;

use crate::v2::on_node_lost::Question;

/// For a task whose volumes have standby copies. `reschedule` then fails over to the first copy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standby {
    /// The copies that could be used now, with the least loss first.
    pub copies: Vec<StandbyCopy>,
    /// The file's `max_loss`. No answer fails over beyond it, or without it.
    pub max_loss: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StandbyCopy {
    pub node: String,
    /// The longest span of writes that it can be missing.
    pub loss: Duration,
}

impl Question {
    /// For a replica that could be cloned on another node, which `reschedule` does: how many other
    /// replicas are left to acknowledge commits.
    pub fn other_replicas(&self) -> Option<u64> {
        let extra: Value = serde_json::from_str(&self.context.extra).ok()?;
        extra["replica"]["others"].as_u64()
    }

    /// `None` if the task's volumes have no standby.
    pub fn standby(&self) -> Option<Standby> {
        let extra: Value = serde_json::from_str(&self.context.extra).ok()?;
        let standby = extra.get("standby")?;
        let duration = |it: &Value| it.as_u64().map(Duration::from_millis);
        let copy = |it: &Value| {
            Some(StandbyCopy { node: it["node"].as_str()?.into(), loss: duration(&it["loss_ms"])? })
        };
        let copies = standby["copies"].as_array().into_iter().flatten().filter_map(copy).collect();
        Some(Standby { copies, max_loss: duration(&standby["max_loss_ms"]) })
    }
}
