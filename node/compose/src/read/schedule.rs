//! `x-mesh.schedule`, and the labels of swarm-cronjob that mean the same.

use mesh_core::model::{Missed, Overlap, Schedule, ServiceSpec};

use crate::{
    Warning,
    error::Result,
    yaml::{Node, Value},
};

const PREFIX: &str = "swarm.cronjob.";

pub(super) fn read(node: &Node) -> Result<Schedule> {
    let cron = |node: &Node| {
        let schedule = Schedule::new(node.text()?);
        schedule.check().map(|()| schedule).map_err(|why| node.error(why))
    };
    if !matches!(node.value, Value::Map(_)) {
        return cron(node);
    }
    let schedule = node.fields(|fields| {
        let given = fields.get("cron", cron)?;
        let mut schedule = given.clone().unwrap_or_else(|| Schedule::new(""));
        fields.choose("overlap", &mut schedule.overlap, Overlap::WORDS)?;
        fields.choose("missed", &mut schedule.missed, Missed::WORDS)?;
        schedule.timeout = fields.get("timeout", Node::duration)?.filter(|it| !it.is_zero());
        Ok(given.and(Some(schedule)))
    })?;
    schedule.ok_or_else(|| node.missing("cron"))
}

/// Call this after the rest of `service` has been read.
pub(super) fn complete(
    service: &Node,
    spec: &mut ServiceSpec,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    if spec.settings.schedule.is_none() {
        // Labels are free-form, so invalid ones are only a warning.
        match from_labels(spec) {
            Ok(schedule) => *spec.settings.schedule = schedule,
            Err(why) => warnings
                .push(service.at.warning(format!("swarm-cronjob's labels are ignored: {why}"))),
        }
    }
    spec.check_schedule().map_err(|why| service.error(why))
}

fn from_labels(spec: &ServiceSpec) -> Result<Option<Schedule>, String> {
    let label =
        |name: &str| spec.settings.labels.get(&format!("{PREFIX}{name}")).map(|it| it.trim());
    let is_on = |name: &str| match label(name).map(str::to_lowercase).as_deref() {
        Some("true" | "t" | "1") => Ok(true),
        Some("false" | "f" | "0") | None => Ok(false),
        Some(_) => Err(format!("`{PREFIX}{name}` must be true or false")),
    };
    if !is_on("enable")? {
        return Ok(None);
    }
    let replicas = label("replicas").map_or(Some(1), |it| it.parse().ok().filter(|it| *it > 0));
    let schedule = Schedule {
        overlap: if is_on("skip-running")? { Overlap::Skip } else { Overlap::Replace },
        missed: Missed::Skip,
        replicas: Some(replicas.ok_or(format!("`{PREFIX}replicas` must be 1 or more"))?),
        ..Schedule::new(label("schedule").ok_or(format!("`{PREFIX}schedule` is missing"))?)
    };
    schedule.check().map(|()| Some(schedule))
}
