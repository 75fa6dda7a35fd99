//! From the merged tree to the model.

mod build;
mod container;
mod deploy;
mod engine_keys;
mod files;
mod ingress;
mod mesh;
mod mounts;
mod network;
mod schedule;
mod service;
mod sidecar;
mod swarm;
mod traefik;

use std::collections::{BTreeMap, BTreeSet};

use mesh_core::{
    ids::{Digest, ServiceName},
    model::{Condition, RestartCondition, ServiceSpec},
};

use crate::{
    Error, PolicyFile, Project, Resolved, Variables, Warning, build::Build, fields::unknown,
    yaml::Node,
};

/// What reading one service needs of the project, and adds to it.
struct Reader<'a> {
    root: &'a Node,
    project: &'a str,
    variables: &'a Variables,
    services: BTreeSet<&'a str>,
    modules: BTreeMap<Digest, PolicyFile>,
    builds_all: bool,
    builds: BTreeMap<String, Build>,
    warnings: Vec<Warning>,
    unreadable: Vec<Error>,
}

pub fn project(resolved: &Resolved) -> Result<Project, Error> {
    let Resolved { name: project, root, variables, warnings, builds_all } = resolved;
    let mut warnings = warnings.clone();
    let services = root.fields(|fields| {
        fields.node("name");
        fields.node("include");
        fields.ignore(&[("version", "it is obsolete")], &mut warnings);
        fields.refuse(&["models"], "is not supported; run the model as a service")?;
        for key in ["networks", "volumes", "configs", "secrets"] {
            fields.get(key, Node::map)?;
        }
        fields.get("services", Node::map)
    })?;
    let services = services.filter(|it| !it.is_empty()).ok_or_else(|| {
        root.at.error("the file has no `services`, or none that COMPOSE_PROFILES enables")
    })?;
    let mut reader = Reader {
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
        let mut spec = reader.service(name, node).map_err(|error| within(error.or_at(at)))?;
        reader.warnings.extend(traefik::label_entry_points(node, &mut spec));
        spec.check().map_err(|why| within(at.error(why)))?;
        specs.push(spec);
    }
    let blame = |(name, why): (String, String)| services[&name].0.error(why);
    refuse_cycles(&specs).map_err(blame)?;
    build::check_bases(&reader.builds).map_err(blame)?;
    sidecar::complete(&mut specs);
    for spec in &specs {
        if let Some(main) =
            spec.template.sidecar().filter(|it| !it.shares_anything()).map(|it| &it.of)
        {
            let (name, why) = (&spec.name.name, "as another service shares with both");
            reader.warnings.push(
                services[name].0.warning(format!("`{name}` is placed beside `{main}`, {why}")),
            );
        }
    }
    mounts::refuse_mixed_sharing(&specs).map_err(blame)?;
    mounts::refuse_bulk(&specs).map_err(blame)?;
    mark_one_shots(&mut specs, root)?;
    network::add_link_aliases(&mut specs, services);
    // What several services share has been read for each.
    let mut seen = BTreeSet::new();
    reader.warnings.retain(|warning| seen.insert(warning.to_string()));
    reader.unreadable.retain(|error| seen.insert(error.to_string()));
    let Reader { modules, builds, warnings, unreadable, .. } = reader;
    Ok(Project { name: project.clone(), services: specs, modules, builds, warnings, unreadable })
}

impl<'a> Reader<'a> {
    fn warn(&mut self, node: &Node, message: impl Into<String>) {
        self.warnings.push(node.at.warning(message));
    }

    /// The top-level entry of `section` that `reference` names.
    fn declaration(&self, section: &str, reference: &Node) -> Result<&'a Node, Error> {
        let name = reference.text()?;
        let declared = || self.root.get(section).into_iter().flat_map(Node::entries);
        declared().find(|(key, _)| *key == name).map(|(_, node)| node).ok_or_else(|| {
            let nearest = unknown("name", name, declared().map(|(key, _)| key.as_str()));
            reference.at.error(format!("{nearest} (see the top-level `{section}`)"))
        })
    }

    fn service_name(&self, node: &Node) -> Result<ServiceName, Error> {
        let name = ServiceName::within(self.project, node.text()?);
        mesh_core::ids::check_name("project", &name.project)
            .and_then(|()| mesh_core::ids::check_name("service", &name.name))
            .map_err(|why| node.at.error(why))?;
        Ok(name)
    }
}

/// A service whose completion is awaited is not restarted after it succeeds.
fn mark_one_shots(specs: &mut [ServiceSpec], root: &Node) -> Result<(), Error> {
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
            let message = format!(
                "{} is awaited to complete, so it cannot always be restarted",
                spec.name.name
            );
            return Err(explicit.at.error(message));
        }
        spec.template.restart.condition = RestartCondition::Never;
    }
    Ok(())
}

/// Returns a service on a cycle, and the message. The catalog looks across projects as well.
fn refuse_cycles(specs: &[ServiceSpec]) -> Result<(), (String, String)> {
    let needs: BTreeMap<_, _> = specs.iter().map(|spec| (&spec.name, &spec.needs)).collect();
    let providers = |name: &ServiceName| {
        needs.get(name).into_iter().flat_map(|it| it.iter()).map(|(it, _)| it.clone()).collect()
    };
    match mesh_core::graph::find_cycle(specs.iter().map(|spec| spec.name.clone()), providers) {
        Some(cycle) => {
            let names: Vec<_> = cycle.iter().map(|name| name.name.as_str()).collect();
            Err((names[0].into(), format!("dependency cycle: {}", names.join(" -> "))))
        }
        None => Ok(()),
    }
}
