//! Custom signals: the numbers that a service reports about itself.

use std::collections::BTreeMap;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::check_name;

const MAX_SIGNALS: usize = 16;
/// The signals that meshnode measures itself.
const BUILT_IN_SIGNALS: [&str; 5] = ["cpu", "memory", "requests", "errors", "latency"];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum SignalSource {
    /// The sum of the series that have `name` and all of `labels`, in Prometheus's text format.
    Metric { name: String, labels: BTreeMap<String, String>, port: u16, path: String },
    /// A command that runs in the task and prints one number.
    Command(Vec<String>),
}

pub fn check_signals(signals: &BTreeMap<String, SignalSource>) -> Result<(), String> {
    if signals.len() > MAX_SIGNALS {
        return Err(format!("a service can have at most {MAX_SIGNALS} signals"));
    }
    signals.iter().try_for_each(|(name, source)| match source {
        _ if BUILT_IN_SIGNALS.contains(&name.as_str()) => {
            Err(format!("meshnode measures the signal `{name}` itself; give this one another name"))
        }
        SignalSource::Command(argv) if argv.is_empty() => {
            Err(format!("the command of signal `{name}` is empty"))
        }
        SignalSource::Metric { path, .. }
            if !path.starts_with('/') || !path.bytes().all(|it| it.is_ascii_graphic()) =>
        {
            Err(format!("the `path` of signal `{name}` must be a path such as /metrics"))
        }
        SignalSource::Metric { name: metric, .. }
            if metric.is_empty()
                || metric
                    .contains(|it: char| !it.is_ascii_alphanumeric() && it != '_' && it != ':') =>
        {
            Err(format!(
                "the `metric` of signal `{name}` may contain only letters, digits, `_` and `:`; \
                 select its series with `labels`"
            ))
        }
        _ => check_name("signal", name),
    })
}
