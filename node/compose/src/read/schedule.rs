//! `x-mesh.schedule`, and the labels of swarm-cronjob that mean the same.

use mesh_core::model::{Missed, Overlap, Schedule, ServiceSpec};

use super::Reader;
use crate::{
    Error,
    yaml::{Node, Value},
};

const PREFIX: &str = "swarm.cronjob.";

pub(super) fn schedule(node: &Node) -> Result<Schedule, Error> {
    let cron = |node: &Node| {
        let schedule = Schedule::new(node.text()?);
        schedule.check().map(|()| schedule).map_err(|why| node.at.error(why))
    };
    if !matches!(node.value, Value::Map(_)) {
        return cron(node);
    }
    let schedule = node.fields(|fields| {
        let given = fields.get("cron", cron)?;
        let mut schedule = given.clone().unwrap_or_else(|| Schedule::new(""));
        fields.set("overlap", &mut schedule.overlap, |node| node.one_of(Overlap::WORDS))?;
        fields.set("missed", &mut schedule.missed, |node| node.one_of(Missed::WORDS))?;
        schedule.timeout = fields.get("timeout", Node::duration)?.filter(|it| !it.is_zero());
        Ok(given.and(Some(schedule)))
    })?;
    schedule.ok_or_else(|| node.at.error("`cron` is missing"))
}

impl Reader<'_> {
    /// Once the rest of `service` has been read.
    pub(super) fn complete_schedule(
        &mut self,
        service: &Node,
        spec: &mut ServiceSpec,
    ) -> Result<(), Error> {
        if spec.settings.schedule.is_none() {
            // Release 1 deployed any labels, so a fault in them is no error.
            match from_labels(spec) {
                Ok(schedule) => *spec.settings.schedule = schedule,
                Err(why) => {
                    self.warn(service, format!("swarm-cronjob's labels are ignored: {why}"))
                }
            }
        }
        spec.check_schedule().map_err(|why| service.at.error(why))
    }
}

fn from_labels(spec: &ServiceSpec) -> Result<Option<Schedule>, String> {
    let label =
        |name: &str| spec.settings.labels.get(&format!("{PREFIX}{name}")).map(|it| it.trim());
    let is_on = |name: &str| match label(name).map(str::to_lowercase).as_deref() {
        Some("true" | "t" | "1") => Ok(true),
        Some("false" | "f" | "0") | None => Ok(false),
        Some(_) => Err(format!("`{PREFIX}{name}` takes true or false")),
    };
    if !is_on("enable")? {
        return Ok(None);
    }
    let replicas = label("replicas").map_or(Some(1), |it| it.parse().ok().filter(|it| *it > 0));
    let schedule = Schedule {
        overlap: if is_on("skip-running")? { Overlap::Skip } else { Overlap::Replace },
        missed: Missed::Skip,
        replicas: Some(replicas.ok_or(format!("`{PREFIX}replicas` takes a number from 1"))?),
        ..Schedule::new(label("schedule").ok_or(format!("`{PREFIX}schedule` is missing"))?)
    };
    schedule.check().map(|()| Some(schedule))
}
