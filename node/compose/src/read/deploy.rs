//! The keys under `deploy`.

use mesh_core::{
    model::{
        Limits, Order, Placement, Restart, RestartCondition, RolloutConfig, Scale, ServiceSpec,
    },
    policy::FailureAction,
};

use super::engine_keys;
use crate::{Warning, error::Result, fields::Fields, yaml::Node};

const FAILURE_ACTIONS: &[(&str, FailureAction)] = &[
    ("pause", FailureAction::Abort),
    ("abort", FailureAction::Abort),
    ("continue", FailureAction::Continue),
    ("rollback", FailureAction::Rollback),
];

/// Whether each is global, and whether it is a job.
const MODES: &[(&str, (bool, bool))] = &[
    ("replicated", (false, false)),
    ("global", (true, false)),
    ("replicated-job", (false, true)),
    ("global-job", (true, true)),
];

pub(super) fn read(
    fields: &mut Fields,
    spec: &mut ServiceSpec,
    warnings: &mut Vec<Warning>,
) -> Result<()> {
    let ServiceSpec { scale, template, settings, .. } = spec;
    let endpoint_modes = [("vip", false), ("dnsrr", true)];
    fields.choose("endpoint_mode", &mut template.networking.round_robin, &endpoint_modes)?;
    let (is_global, is_job) = fields.get("mode", |node| node.one_of(MODES))?.unwrap_or_default();
    if is_global {
        let why = "cannot be used with `mode: global`, which runs one task per node";
        fields.refuse(&["replicas"], why)?;
        *scale = Some(Scale::Global);
    }
    fields.set("replicas", scale, |node| {
        let replicas = Scale::Replicas(node.count()?);
        replicas.check(template).map_err(|why| node.error(why))?;
        Ok(Some(replicas))
    })?;
    settings.labels.extend(fields.get("labels", Node::texts)?.unwrap_or_default());

    fields.nested("update_config", |fields| rollout(fields, &mut settings.update))?;
    (settings.rollback.order, settings.rollback.parallelism) =
        (settings.update.order, settings.update.parallelism);
    fields.nested("rollback_config", |fields| {
        rollout(fields, &mut settings.rollback)?;
        if settings.rollback.failure_action == FailureAction::Rollback {
            settings.rollback.failure_action = FailureAction::Abort;
            let why = "a rollback is never rolled back, so one that fails is aborted";
            fields.ignore(&[("failure_action", why)], warnings);
        }
        Ok(())
    })?;

    fields.nested("restart_policy", |fields| restart_policy(fields, &mut template.restart))?;
    settings.must_complete = is_job;
    if is_job && template.restart.condition == RestartCondition::Always {
        template.restart.condition = RestartCondition::OnFailure;
    }
    fields.nested("placement", |fields| placement(fields, &mut template.placement))?;
    fields.nested("resources", |fields| {
        fields.nested("limits", |fields| {
            limits(fields, ["cpus", "memory", "pids"], &mut template.limits)
        })?;
        fields.nested("reservations", |fields| {
            let why = "nodes do not track these; use a node label and a constraint instead";
            fields.ignore(&[("generic_resources", why)], warnings);
            match template.container_mut() {
                None => fields.refuse(&["devices"], "cannot be enforced for a process")?,
                Some(container) => {
                    let requests = fields.get("devices", engine_keys::device_requests)?;
                    let option =
                        requests.map(|it| engine_keys::at("HostConfig.DeviceRequests", it));
                    container.options.extend(option.map(|it| ("reserved devices".into(), it)));
                }
            }
            fields.set("cpus", &mut template.reservations.millicpus, Node::millicpus)?;
            fields.set("memory", &mut template.reservations.memory, Node::bytes)
        })
    })
}

/// As in Docker, zero is no limit.
pub(super) fn limits(
    fields: &mut Fields,
    [cpus, memory, pids]: [&'static str; 3],
    limits: &mut Limits,
) -> Result<()> {
    let given = |amount: u64| Some(amount).filter(|it| *it > 0);
    fields.set(cpus, &mut limits.millicpus, |node| node.millicpus().map(given))?;
    fields.set(memory, &mut limits.memory, |node| node.bytes().map(given))?;
    fields.set(pids, &mut limits.pids, |node| Ok(given(node.integer()?.max(0) as u64)))
}

fn rollout(fields: &mut Fields, config: &mut RolloutConfig) -> Result<()> {
    fields.set("parallelism", &mut config.parallelism, Node::count)?;
    fields.set("delay", &mut config.delay, Node::duration)?;
    fields.choose("order", &mut config.order, Order::WORDS)?;
    fields.set("monitor", &mut config.monitor, Node::duration)?;
    fields.choose("failure_action", &mut config.failure_action, FAILURE_ACTIONS)?;
    fields.set("max_failure_ratio", &mut config.max_failure_ratio, Node::ratio)
}

fn restart_policy(fields: &mut Fields, restart: &mut Restart) -> Result<()> {
    fields.choose("condition", &mut restart.condition, RestartCondition::WORDS)?;
    fields.set("delay", &mut restart.delay, Node::duration)?;
    // As in Swarm, zero is no limit.
    fields.set("max_attempts", &mut restart.max_attempts, |node| {
        Ok(Some(node.count()?).filter(|it| *it > 0))
    })?;
    fields.set("window", &mut restart.window, |node| {
        Ok(Some(node.duration()?).filter(|it| !it.is_zero()))
    })
}

fn placement(fields: &mut Fields, placement: &mut Placement) -> Result<()> {
    let preference = |node: &Node| {
        let attribute = node.fields(|fields| fields.get("spread", Node::parsed))?;
        attribute.ok_or_else(|| node.missing("spread"))
    };
    fields.set("constraints", &mut placement.constraints, |node| node.each(Node::parsed))?;
    fields.set("preferences", &mut placement.spread_over, |node| node.each(preference))?;
    placement.max_per_node = fields.get("max_replicas_per_node", Node::count)?.filter(|it| *it > 0);
    Ok(())
}
