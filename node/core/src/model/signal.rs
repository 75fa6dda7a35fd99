//! The numbers that a service gives of itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::check_name;

const MAX_SIGNALS: usize = 16;
/// Those that meshnode measures.
const BUILT_IN_SIGNALS: [&str; 5] = ["cpu", "memory", "requests", "errors", "latency"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SignalSource {
    /// The sum of the series that have `name` and all of `labels`, in Prometheus's text format.
    Metric { name: String, labels: BTreeMap<String, String>, port: u16, path: String },
    /// It is run in the task, and prints one number.
    Command(Vec<String>),
}

pub fn check_signals(signals: &BTreeMap<String, SignalSource>) -> Result<(), String> {
    if signals.len() > MAX_SIGNALS {
        return Err(format!("a service has up to {MAX_SIGNALS} signals"));
    }
    signals.iter().try_for_each(|(name, source)| match source {
        _ if BUILT_IN_SIGNALS.contains(&name.as_str()) => {
            Err(format!("meshnode measures the signal `{name}` itself; give this one another name"))
        }
        SignalSource::Command(words) if words.is_empty() => Err(format!("the command of signal `{name}` is empty")),
        SignalSource::Metric { path, .. } if !path.starts_with('/') || !path.bytes().all(|it| it.is_ascii_graphic()) => {
            Err(format!("the `path` of signal `{name}` must be one such as /metrics"))
        }
        SignalSource::Metric { name: metric, .. } if metric.is_empty() || metric.contains(|it: char| !it.is_ascii_alphanumeric() && it != '_' && it != ':') => {
            Err(format!("the `metric` of signal `{name}` must be a name of letters, digits, `_` and `:`; choose its series with `labels`"))
        }
        _ => check_name("signal", name),
    })
}
