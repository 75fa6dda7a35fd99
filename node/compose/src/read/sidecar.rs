//! `network_mode: service:NAME` and `volumes_from`, which keep two services' tasks on one node.

use std::collections::BTreeMap;

use mesh_core::{
    ids::ServiceName,
    model::{Condition, Scale, ServiceSpec, Sidecar},
};

use super::context::Context;
use crate::{
    error::Result,
    fields::{Fields, unknown},
    yaml::Node,
};

/// The Docker engine allows these only on the service that owns the network.
const NETWORK_KEYS: &[&str] =
    &["ports", "networks", "dns", "dns_search", "dns_opt", "hostname", "extra_hosts"];

pub(super) fn read(cx: &Context, fields: &mut Fields) -> Result<Option<Sidecar>> {
    let network = fields.get("network_mode", |node| {
        let name = node.text()?.strip_prefix("service:");
        name.map(|name| other_service(cx, name, node)).transpose()
    })?;
    let network = network.flatten();
    if let Some(main) = &network {
        let why = format!("must be set on `{main}`, whose network this service shares");
        fields.refuse(NETWORK_KEYS, &why)?;
    }
    let volumes_from = fields
        .get("volumes_from", |node| node.each(|it| read_volumes_from(cx, it)))?
        .unwrap_or_default();
    let main = network.clone().or(volumes_from.first().map(|(name, _)| name.clone()));
    let shares_network = network.is_some();
    Ok(main.map(|of| Sidecar { of, shares_network, volumes_from, reaches_host: false }))
}

fn read_volumes_from(cx: &Context, node: &Node) -> Result<(String, bool)> {
    let (name, mode) = node.text()?.split_once(':').unwrap_or((node.text()?, "rw"));
    match mode {
        _ if name == "container" => Err(node.error(
            "`container:NAME` is not supported, because that container may be on any host; name a \
             service from this file",
        )),
        "ro" | "rw" => Ok((other_service(cx, name, node)?, mode == "ro")),
        _ => Err(node.expected("SERVICE, SERVICE:ro or SERVICE:rw")),
    }
}

fn other_service(cx: &Context, name: &str, node: &Node) -> Result<String> {
    let service = cx.root.get("services").and_then(|it| it.get(name));
    match service.map(|it| it.text_at("runtime")) {
        None => Err(node.error(unknown("service", name, cx.services.iter().copied()))),
        Some(Some("process")) => Err(node.error(format!(
            "`{name}` is a process; only containers can share a network or volumes"
        ))),
        Some(_) => Ok(name.into()),
    }
}

/// Fills in what sidecars inherit from other services. The dependencies must have no cycle.
pub(super) fn complete(specs: &mut [ServiceSpec]) {
    let positions: BTreeMap<_, _> =
        specs.iter().enumerate().map(|(at, it)| (it.name.name.clone(), at)).collect();
    let mut project = Sidecars { specs, positions };
    (0..project.specs.len()).for_each(|at| project.colocate_sources(at));
    // Each pass carries a fact one service further along a chain.
    while (0..project.specs.len()).any(|at| project.inherit(at)) {}
}

struct Sidecars<'a> {
    specs: &'a mut [ServiceSpec],
    positions: BTreeMap<String, usize>,
}

impl Sidecars<'_> {
    fn spec(&self, name: &str) -> &ServiceSpec {
        &self.specs[self.positions[name]]
    }

    /// The service that decides where the tasks of `name` go.
    fn leader<'a>(&'a self, name: &'a str) -> &'a str {
        self.spec(name).template.sidecar().map_or(name, |it| self.leader(&it.of))
    }

    fn depends_on(&self, name: &str, other: &str) -> bool {
        let (mut reached, mut next) = (vec![name], 0);
        while let Some(name) = reached.get(next).copied() {
            let spec = self.spec(name);
            let needs =
                spec.needs.iter().map(|(it, _)| it).filter(|it| it.project == spec.name.project);
            let new: Vec<_> = needs
                .map(|it| it.name.as_str())
                .filter(|it| self.positions.contains_key(*it) && !reached.contains(it))
                .collect();
            reached.extend(new);
            next += 1;
        }
        reached.contains(&other)
    }

    /// A task that shares with several services needs a task of each on its node. So one of them
    /// becomes a sidecar of the other: it shares nothing, and only follows its placement.
    fn colocate_sources(&mut self, at: usize) {
        let Some(sidecar) = self.specs[at].template.sidecar().cloned() else { return };
        for (source, _) in &sidecar.volumes_from {
            let (mut main, mut other) =
                (self.leader(&sidecar.of).to_owned(), self.leader(source).to_owned());
            if main == other {
                continue;
            }
            if self.depends_on(&main, &other) {
                std::mem::swap(&mut main, &mut other);
            }
            let spec = &mut self.specs[self.positions[&other]];
            let needed = ServiceName::new(&spec.name.project, &main);
            if spec.needs.iter().all(|(it, _)| *it != needed) {
                spec.needs.push((needed, Condition::Started));
            }
            if let Some(container) = spec.template.container_mut() {
                *container.sidecar = Some(Sidecar { of: main, ..Sidecar::default() });
            }
        }
    }

    /// Returns whether it changed anything.
    fn inherit(&mut self, at: usize) -> bool {
        let spec = &self.specs[at];
        let Some(sidecar) = spec.template.sidecar() else { return false };
        let others = sidecar.volumes_from.iter().map(|(name, _)| name).chain([&sidecar.of]);
        let reaches_host = others
            .into_iter()
            .any(|name| sidecar.reaches_host_through(name, &self.spec(name).template));
        let may_follow =
            sidecar.shares_anything() && spec.scale.is_none() && !spec.template.singleton;
        let main = self.spec(&sidecar.of);
        let is_global = may_follow && main.scale == Some(Scale::Global);
        let follows_scale = may_follow
            && !is_global
            && spec.settings.schedule.is_none()
            && spec.settings.scale_bounds.is_none();
        let changes = is_global
            || (reaches_host, follows_scale)
                != (sidecar.reaches_host, *spec.settings.follows_scale);

        let inherited = is_global.then(|| main.template.placement.constraints.clone());
        let spec = &mut self.specs[at];
        spec.template.placement.constraints.extend(inherited.into_iter().flatten());
        (spec.scale, *spec.settings.follows_scale) =
            (spec.scale.or(is_global.then_some(Scale::Global)), follows_scale);
        if let Some(sidecar) = spec.template.container_mut().and_then(|it| it.sidecar.as_mut()) {
            sidecar.reaches_host = reaches_host;
        }
        changes
    }
}
