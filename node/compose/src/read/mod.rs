//! Reads the merged tree into the model.

mod backup;
mod build;
mod container;
mod context;
mod deploy;
mod engine_keys;
mod files;
mod ingress;
mod mesh;
mod mounts;
mod network;
mod replication;
mod schedule;
mod service;
mod sidecar;
mod standby;
mod swarm;
mod traefik;

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    graph::find_cycle,
    ids::ServiceName,
    model::{Condition, RestartCondition, ServiceSpec},
};

use self::context::Context;
use crate::{
    Error, Project, Resolved, Source,
    error::Result,
    yaml::{Map, Node},
};

pub fn project(resolved: &Resolved) -> Result<Project> {
    let Resolved { name: project, root, variables, warnings, builds_all } = resolved;
    let mut warnings = warnings.clone();
    let services = root.fields(|fields| {
        fields.node("name");
        fields.node("include");
        fields.ignore(&[("version", "the key is obsolete")], &mut warnings);
        fields.refuse(&["models"], "is not supported; run the model as a service")?;
        for key in ["networks", "volumes", "configs", "secrets"] {
            fields.get(key, Node::map)?;
        }
        fields.get("services", Node::map)
    })?;
    let services = services.filter(|it| !it.is_empty()).ok_or_else(|| {
        root.error("the file has no `services`, or none that COMPOSE_PROFILES enables")
    })?;
    let mut cx = Context {
        root,
        project,
        variables,
        services: services.keys().map(String::as_str).collect(),
        modules: BTreeMap::new(),
        builds_all: *builds_all,
        builds: BTreeMap::new(),
        warnings,
        unreadable: Vec::new(),
    };

    let mut specs = Vec::new();
    for (name, (at, node)) in services {
        let within = |error: Error| error.within(name).within("services");
        let mut spec =
            service::read(&mut cx, name, node).map_err(|error| within(error.or_at(at)))?;
        cx.warnings.extend(traefik::label_entry_points(node, &mut spec));
        spec.check().map_err(|why| within(at.error(why)))?;
        specs.push(spec);
    }
    refuse_cycles(&specs, services)?;
    build::check_bases(&cx.builds, services)?;
    sidecar::complete(&mut specs);
    for spec in &specs {
        if let Some(sidecar) = spec.template.sidecar().filter(|it| !it.shares_anything()) {
            let (name, main) = (&spec.name.name, &sidecar.of);
            cx.warnings.push(services[name].0.warning(format!(
                "`{name}` is placed on the same node as `{main}`, because another service shares \
                 volumes or a network with both"
            )));
        }
    }
    mounts::refuse_mixed_sharing(&specs, services)?;
    mounts::check_embedded_size(&specs, services)?;
    mark_jobs(&mut specs, root)?;
    network::add_link_aliases(&mut specs, services);
    // A declaration that several services use has been read once for each of them.
    let mut seen = BTreeSet::new();
    cx.warnings.retain(|warning| seen.insert(warning.to_string()));
    cx.unreadable.retain(|error| seen.insert(error.to_string()));
    let Context { modules, builds, warnings, unreadable, .. } = cx;
    let (name, source) = (project.clone(), Source(root.clone()));
    Ok(Project { name, services: specs, modules, builds, warnings, unreadable, source })
}

/// A service that another waits on to complete is a job: it is not restarted after it succeeds.
fn mark_jobs(specs: &mut [ServiceSpec], root: &Node) -> Result<()> {
    let needs = specs.iter().flat_map(|spec| &spec.needs);
    let awaited: BTreeSet<_> =
        needs.filter(|(_, it)| *it == Condition::Completed).map(|(name, _)| name.clone()).collect();
    for spec in specs.iter_mut().filter(|spec| awaited.contains(&spec.name)) {
        spec.settings.must_complete = true;
        if spec.template.restart.condition != RestartCondition::Always {
            continue;
        }
        let service = root.get("services").and_then(|it| it.get(&spec.name.name));
        let condition =
            service.and_then(|it| it.get("deploy")?.get("restart_policy")?.get("condition"));
        if let Some(explicit) = condition.or_else(|| service?.get("restart")) {
            return Err(explicit.error(format!(
                "{} cannot always restart, because another service waits for it to complete",
                spec.name.name
            )));
        }
        spec.template.restart.condition = RestartCondition::Never;
    }
    Ok(())
}

/// Within this project. The catalog checks across projects as well.
fn refuse_cycles(specs: &[ServiceSpec], services: &Map) -> Result<()> {
    let needs: BTreeMap<_, _> = specs.iter().map(|spec| (&spec.name, &spec.needs)).collect();
    let providers = |name: &ServiceName| {
        needs.get(name).into_iter().flat_map(|it| it.iter()).map(|(it, _)| it.clone()).collect()
    };
    find_cycle(specs.iter().map(|spec| spec.name.clone()), providers).map_or(Ok(()), |cycle| {
        let names: Vec<_> = cycle.iter().map(|name| name.name.as_str()).collect();
        Err(services[names[0]].0.error(format!("dependency cycle: {}", names.join(" -> "))))
    })
}
