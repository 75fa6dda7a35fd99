//! Limits the memory of each project's tasks. A project that is over its quota may still shrink.
//!
//! Settings: `mib`, the quota; and `projects`, which has other quotas by a project's name.

use std::collections::BTreeMap;

use mesh_policy::v2::{
    Context,
    admit::{Action, Answer, Question},
};
use serde::Deserialize;

mesh_policy::v2::export!(admit);
mesh_policy::extras::export_check!(Context::settings::<Settings>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    mib: u64,
    #[serde(default)]
    projects: BTreeMap<String, u64>,
}

#[derive(Deserialize)]
struct Extra {
    project: Change,
}

#[derive(Deserialize)]
struct Change {
    before: Totals,
    after: Totals,
}

#[derive(Deserialize)]
struct Totals {
    limit_memory_bytes: u64,
    without_memory_limit: u64,
}

fn admit(Question { context, .. }: Question) -> Answer {
    check(&context).unwrap_or_else(|error| Answer::new(Action::Deny, error.to_string()))
}

fn check(context: &Context) -> serde_json::Result<Answer> {
    let Settings { mib, projects } = context.settings()?;
    let Extra { project: Change { before, after } } = serde_json::from_str(&context.extra)?;
    let quota = projects.get(&context.project).copied().unwrap_or(mib);
    let used = after.limit_memory_bytes.div_ceil(1 << 20);
    let usage = format!("{} would have {used} MiB, of a quota of {quota}", context.project);
    Ok(if after.without_memory_limit > before.without_memory_limit {
        Answer::new(Action::Deny, "Every task needs a memory limit, which counts towards the quota")
    } else if used > quota && after.limit_memory_bytes > before.limit_memory_bytes {
        Answer::new(Action::Deny, usage)
    } else {
        Answer::new(Action::Allow, usage)
    })
}
