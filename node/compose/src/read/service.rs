//! The keys directly under a service.

use std::collections::BTreeMap;

use mesh_core::{
    ids::ServiceName,
    model::{
        CheckTiming, Condition, Healthcheck, LifecycleHook, Order, Restart, RestartCondition,
        Runtime, Scale, ServiceSpec, Template,
    },
};

use super::{
    container, context::Context, deploy, files, mesh, mounts, network, replication, schedule, swarm,
};
use crate::{
    error::Result,
    fields::{Fields, unknown},
    yaml::{Node, Value},
};

const IGNORED: &[(&str, &str)] = &[
    ("attach", "`meshnode logs` shows any task's output"),
    ("develop", "meshnode does not watch files"),
];

const UNSUPPORTED: &[&str] = &["models", "provider", "use_api_socket"];

pub(super) fn read(cx: &mut Context, name: &str, node: &Node) -> Result<ServiceSpec> {
    let mut spec =
        ServiceSpec { name: ServiceName::new(cx.project, name), ..ServiceSpec::default() };
    let is_process = node.text_at("runtime") == Some("process");
    node.fields(|fields| {
        // These are already resolved. They are listed so that "did you mean" can suggest them.
        for key in ["extends", "env_file", "label_file"] {
            fields.node(key);
        }
        fields.get("profiles", |node| node.each(Node::owned))?;
        fields.ignore(IGNORED, &mut cx.warnings);
        fields.refuse(UNSUPPORTED, "is not supported; remove it")?;
        fields.set("labels", &mut spec.settings.labels, Node::texts)?;
        if is_process {
            container::reject_for_process(fields, &mut cx.warnings)?;
            fields.set("ulimits", &mut *spec.template.open_files, container::open_files)?;
        } else {
            let container = container::read(cx, fields, name, node, &spec.settings.labels)?;
            spec.template.runtime = Runtime::Container(Box::new(container));
        }
        read_program(cx, fields, &mut spec.template)?;
        fields.set("mem_reservation", &mut spec.template.reservations.memory, Node::bytes)?;
        deploy::limits(fields, ["cpus", "mem_limit", "pids_limit"], &mut spec.template.limits)?;
        network::read(cx, fields, &mut spec.template)?;
        fields.set("depends_on", &mut spec.needs, |node| read_needs(cx, name, node))?;
        spec.scale = fields.get("scale", Node::count)?.map(Scale::Replicas);
        fields.nested("deploy", |fields| deploy::read(fields, &mut spec, &mut cx.warnings))?;
        fields.nested("x-mesh", |fields| mesh::read(cx, fields, &mut spec))?;
        mounts::read(cx, fields, &mut spec)?;
        files::read(cx, fields, &mut spec)
    })?;
    if !is_process && node.get("image").is_none() && !cx.builds.contains_key(name) {
        return Err(node.error(
            "the service needs an `image`, a `build`, or `runtime: process` to run `command` on \
             the host",
        ));
    }
    // Replayed requests need an old task to compare with, and visitors need one meanwhile.
    let order = node.get("deploy").and_then(|it| it.get("update_config")?.get("order"));
    if spec.settings.replay.is_some() && order.is_none() {
        spec.settings.update.order = Order::StartFirst;
    }
    replication::complete(node, &mut spec);
    schedule::complete(node, &mut spec, &mut cx.warnings)?;
    cx.warnings.extend(swarm::warnings(node, &spec));
    spec.scale
        .map_or(Ok(()), |scale| scale.check(&spec.template))
        .map_err(|why| node.error(why))?;
    Ok(spec)
}

fn read_program(cx: &Context, fields: &mut Fields, template: &mut Template) -> Result<()> {
    fields.set("entrypoint", &mut template.entrypoint, Node::words)?;
    fields.set("command", &mut template.command, Node::words)?;
    fields.set("environment", &mut template.environment, environment)?;
    template.working_dir = working_dir(cx, fields, template)?;
    template.user = fields.non_empty("user")?;
    template.stop.signal = fields.get("stop_signal", Node::signal)?;
    fields.set("stop_grace_period", &mut template.stop.grace, Node::duration)?;
    fields.get("healthcheck", |node| healthcheck(node, template))?;
    let hooks = |node: &Node| node.each(|hook| read_hook(cx, hook, template));
    (*template.post_start, *template.pre_stop) = (
        fields.get("post_start", hooks)?.unwrap_or_default(),
        fields.get("pre_stop", hooks)?.unwrap_or_default(),
    );
    fields.set("restart", &mut template.restart, restart)
}

fn read_hook(cx: &Context, node: &Node, template: &Template) -> Result<LifecycleHook> {
    let hook = node.fields(|fields| {
        Ok(LifecycleHook {
            command: fields.get("command", Node::words)?.unwrap_or_default(),
            user: fields.non_empty("user")?,
            privileged: fields.flag("privileged")?,
            working_dir: working_dir(cx, fields, template)?,
            environment: fields.get("environment", environment)?.unwrap_or_default(),
        })
    })?;
    hook.check(template).map(|()| hook).map_err(|why| node.error(why))
}

fn working_dir(cx: &Context, fields: &mut Fields, template: &Template) -> Result<Option<String>> {
    fields.get("working_dir", |node| match template.container() {
        Some(_) => node.owned(),
        None => node.path_text(cx.variables),
    })
}

fn read_needs(cx: &mut Context, own: &str, node: &Node) -> Result<Vec<(ServiceName, Condition)>> {
    let mut needs = Vec::new();
    for (name, (at, options)) in node.map()? {
        let (condition, required) = options.fields(|fields| {
            if fields.flag("restart")? {
                let why = format!("this service is not restarted when `{name}` is updated");
                fields.ignore(&[("restart", &why)], &mut cx.warnings);
            }
            let condition = fields.get("condition", |node| node.one_of(&Condition::WORDS[1..]))?;
            Ok((condition.unwrap_or(Condition::Started), fields.get("required", Node::boolean)?))
        })?;
        let others = || cx.services.iter().copied().filter(|it| *it != own);
        let complaint = || unknown("service", name, others());
        if cx.services.contains(name.as_str()) {
            needs.push((ServiceName::new(cx.project, name), condition));
        } else if required != Some(false) && cx.root.get("version").is_some() {
            // Swarm ignores this key, so a working stack file may have anything in it.
            cx.warnings.push(at.warning(format!("`depends_on` is ignored for an {}", complaint())));
        } else if required != Some(false) {
            return Err(at.error(complaint()));
        }
    }
    Ok(needs)
}

/// A name that still has no value is left out.
fn environment(node: &Node) -> Result<BTreeMap<String, String>> {
    let mut variables = BTreeMap::new();
    for (name, (at, value)) in node.map()? {
        if name.is_empty() || name.contains('=') {
            return Err(at.error(format!("{name:?} is not a valid variable name")));
        }
        if !value.is_null() {
            variables.insert(name.clone(), value.owned()?);
        }
    }
    Ok(variables)
}

fn healthcheck(node: &Node, template: &mut Template) -> Result<()> {
    let (command, timing, disabled) = node.fields(|fields| {
        let timing = CheckTiming {
            interval: fields.get("interval", Node::duration)?,
            timeout: fields.get("timeout", Node::duration)?,
            retries: fields.get("retries", Node::count)?,
            start_period: fields.get("start_period", Node::duration)?,
            start_interval: fields.get("start_interval", Node::duration)?,
        };
        let disabled = fields.flag("disable")?;
        Ok((fields.get("test", probe_command)?, timing, disabled))
    })?;
    let uses_image_check = command.is_none() && !disabled;
    let command = command.flatten().filter(|_| !disabled);
    template.healthcheck = command.map(|command| timing.applied_to(Healthcheck::new(command)));
    match template.container_mut() {
        Some(container) => container.image_check = uses_image_check.then_some(timing),
        None if uses_image_check => return Err(node.missing("test")),
        None => {}
    }
    Ok(())
}

fn probe_command(node: &Node) -> Result<Option<Vec<String>>> {
    let test = match &node.value {
        Value::Scalar { text, .. } => vec!["CMD-SHELL".into(), text.clone()],
        _ => node.each(Node::owned)?,
    };
    Healthcheck::command_of(&test).map_err(|why| node.error(why))
}

fn restart(node: &Node) -> Result<Restart> {
    let invalid = || node.expected("one of no, always, unless-stopped, on-failure, on-failure:N");
    let (condition, max_attempts) = match node.text()? {
        "no" | "false" => (RestartCondition::Never, None),
        "always" | "unless-stopped" => (RestartCondition::Always, None),
        "on-failure" => (RestartCondition::OnFailure, None),
        text => {
            let attempts = text
                .strip_prefix("on-failure:")
                .and_then(|it| it.parse().ok())
                .ok_or_else(invalid)?;
            (RestartCondition::OnFailure, Some(attempts).filter(|it| *it > 0))
        }
    };
    Ok(Restart { condition, max_attempts, ..Restart::default() })
}
