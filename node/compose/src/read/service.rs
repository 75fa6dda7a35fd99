//! The keys directly under a service.

use std::collections::BTreeMap;

use mesh_core::{
    ids::ServiceName,
    model::{
        CheckTiming, Condition, Healthcheck, LifecycleHook, Restart, RestartCondition, Runtime,
        Scale, ServiceSpec, Template,
    },
};

use super::{Reader, container};
use crate::{
    Error,
    fields::{Fields, unknown},
    yaml::{Node, Value},
};

const IGNORED: &[(&str, &str)] = &[
    ("attach", "`meshnode logs` shows any task's output"),
    ("develop", "meshnode does not watch files"),
];

const UNSUPPORTED: &[&str] = &["models", "provider", "use_api_socket"];

impl Reader<'_> {
    pub(super) fn service(&mut self, name: &str, node: &Node) -> Result<ServiceSpec, Error> {
        let mut spec =
            ServiceSpec { name: ServiceName::new(self.project, name), ..ServiceSpec::default() };
        let is_process = node.text_at("runtime") == Some("process");
        node.fields(|fields| {
            // These have been dealt with, and are named here so that a typo finds them.
            for key in ["extends", "env_file", "label_file"] {
                fields.node(key);
            }
            fields.get("profiles", |node| node.each(Node::owned))?;
            fields.ignore(IGNORED, &mut self.warnings);
            fields.refuse(UNSUPPORTED, "is not supported; remove it")?;
            fields.set("labels", &mut spec.settings.labels, Node::texts)?;
            if is_process {
                container::set_aside(fields, &mut self.warnings)?;
                fields.set("ulimits", &mut *spec.template.open_files, container::open_files)?;
            } else {
                let container = self.container(fields, name, node, &spec.settings.labels)?;
                spec.template.runtime = Runtime::Container(Box::new(container));
            }
            self.program(fields, &mut spec.template)?;
            resources(fields, &mut spec.template)?;
            self.networking(fields, &mut spec.template)?;
            fields.set("depends_on", &mut spec.needs, |node| self.dependencies(node))?;
            spec.scale = fields.get("scale", Node::count)?.map(Scale::Replicas);
            fields.nested("deploy", |fields| self.deploy(fields, &mut spec))?;
            fields.nested("x-mesh", |fields| self.mesh(fields, &mut spec))?;
            self.mounts(fields, &mut spec)?;
            self.files(fields, &mut spec)
        })?;
        if !is_process && node.get("image").is_none() && !self.builds.contains_key(name) {
            return Err(node.at.error("it needs an `image` or a `build`, or `runtime: process` to run `command` on the host"));
        }
        self.complete_schedule(node, &mut spec)?;
        self.warn_of_swarm(node, &spec);
        spec.scale
            .map_or(Ok(()), |scale| scale.check(&spec.template))
            .map_err(|why| node.at.error(why))?;
        Ok(spec)
    }

    fn program(&self, fields: &mut Fields, template: &mut Template) -> Result<(), Error> {
        fields.set("entrypoint", &mut template.entrypoint, Node::words)?;
        fields.set("command", &mut template.command, Node::words)?;
        fields.set("environment", &mut template.environment, environment)?;
        template.working_dir = self.working_dir(fields, template)?;
        template.user = user(fields)?;
        template.stop.signal = fields.get("stop_signal", Node::signal)?;
        fields.set("stop_grace_period", &mut template.stop.grace, Node::duration)?;
        fields.get("healthcheck", |node| healthcheck(node, template))?;
        let hooks = |node: &Node| node.each(|hook| self.hook(hook, template));
        (*template.post_start, *template.pre_stop) = (
            fields.get("post_start", hooks)?.unwrap_or_default(),
            fields.get("pre_stop", hooks)?.unwrap_or_default(),
        );
        fields.set("restart", &mut template.restart, restart)
    }

    fn hook(&self, node: &Node, template: &Template) -> Result<LifecycleHook, Error> {
        let hook = node.fields(|fields| {
            Ok(LifecycleHook {
                command: fields.get("command", Node::words)?.unwrap_or_default(),
                user: user(fields)?,
                privileged: fields.get("privileged", Node::boolean)?.unwrap_or(false),
                working_dir: self.working_dir(fields, template)?,
                environment: fields.get("environment", environment)?.unwrap_or_default(),
            })
        })?;
        hook.check(template).map(|()| hook).map_err(|why| node.at.error(why))
    }

    fn working_dir(
        &self,
        fields: &mut Fields,
        template: &Template,
    ) -> Result<Option<String>, Error> {
        fields.get("working_dir", |node| match template.container() {
            Some(_) => node.owned(),
            None => node.path_text(self.variables),
        })
    }

    fn dependencies(&mut self, node: &Node) -> Result<Vec<(ServiceName, Condition)>, Error> {
        let mut needs = Vec::new();
        for (name, (at, options)) in node.map()? {
            let (condition, required) = options.fields(|fields| {
                if fields.get("restart", Node::boolean)? == Some(true) {
                    let why = format!("it is not restarted when `{name}` is updated");
                    fields.ignore(&[("restart", &why)], &mut self.warnings);
                }
                let condition =
                    fields.get("condition", |node| node.one_of(&Condition::WORDS[1..]))?;
                Ok((
                    condition.unwrap_or(Condition::Started),
                    fields.get("required", Node::boolean)?,
                ))
            })?;
            let complaint = || unknown("service", name, self.services.iter().copied());
            if self.services.contains(name.as_str()) {
                needs.push((ServiceName::new(self.project, name), condition));
            } else if required != Some(false) && self.root.get("version").is_some() {
                // Swarm never looks at this key, so a stack file may have anything in it.
                self.warnings
                    .push(at.warning(format!("`depends_on` is ignored for an {}", complaint())));
            } else if required != Some(false) {
                return Err(at.error(complaint()));
            }
        }
        Ok(needs)
    }
}

fn user(fields: &mut Fields) -> Result<Option<String>, Error> {
    Ok(fields.get("user", Node::owned)?.filter(|user| !user.is_empty()))
}

/// A name that has no value by now is left out.
fn environment(node: &Node) -> Result<BTreeMap<String, String>, Error> {
    let mut variables = BTreeMap::new();
    for (name, (at, value)) in node.map()? {
        if name.is_empty() || name.contains('=') {
            return Err(at.error(format!("{name:?} is not a variable's name")));
        }
        if !value.is_null() {
            variables.insert(name.clone(), value.owned()?);
        }
    }
    Ok(variables)
}

fn resources(fields: &mut Fields, template: &mut Template) -> Result<(), Error> {
    fields.set("mem_reservation", &mut template.reservations.memory, Node::bytes)?;
    super::deploy::limits(fields, ["cpus", "mem_limit", "pids_limit"], &mut template.limits)
}

fn healthcheck(node: &Node, template: &mut Template) -> Result<(), Error> {
    let (command, timing, disabled) = node.fields(|fields| {
        let timing = CheckTiming {
            interval: fields.get("interval", Node::duration)?,
            timeout: fields.get("timeout", Node::duration)?,
            retries: fields.get("retries", Node::count)?,
            start_period: fields.get("start_period", Node::duration)?,
            start_interval: fields.get("start_interval", Node::duration)?,
        };
        let disabled = fields.get("disable", Node::boolean)? == Some(true);
        Ok((fields.get("test", probe_command)?, timing, disabled))
    })?;
    let is_the_images = command.is_none() && !disabled;
    let command = command.flatten().filter(|_| !disabled);
    template.healthcheck = command.map(|command| timing.applied_to(Healthcheck::new(command)));
    match template.container_mut() {
        Some(container) => container.image_check = is_the_images.then_some(timing),
        None if is_the_images => return Err(node.at.error("`test` is missing")),
        None => {}
    }
    Ok(())
}

fn probe_command(node: &Node) -> Result<Option<Vec<String>>, Error> {
    let test = match &node.value {
        Value::Scalar { text, .. } => vec!["CMD-SHELL".into(), text.clone()],
        _ => node.each(Node::owned)?,
    };
    Healthcheck::command_of(&test).map_err(|why| node.at.error(why))
}

fn restart(node: &Node) -> Result<Restart, Error> {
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
