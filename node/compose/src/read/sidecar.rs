//! `network_mode: service:NAME` and `volumes_from`, which keep a service's tasks beside another's.

use std::collections::BTreeMap;

use mesh_core::{
    ids::ServiceName,
    model::{Condition, Scale, ServiceSpec, Sidecar},
};

use super::Reader;
use crate::{
    Error,
    fields::{Fields, unknown},
    yaml::Node,
};

/// These are the main service's to give, as the engine has it.
const OF_THE_NETWORK: &[&str] =
    &["ports", "networks", "dns", "dns_search", "dns_opt", "hostname", "extra_hosts"];

impl Reader<'_> {
    pub(super) fn sidecar(&self, fields: &mut Fields) -> Result<Option<Sidecar>, Error> {
        let network = fields.get("network_mode", |node| {
            node.text()?
                .strip_prefix("service:")
                .map(|name| self.other_service(name, node))
                .transpose()
        })?;
        let network = network.flatten();
        if let Some(main) = &network {
            fields.refuse(
                OF_THE_NETWORK,
                &format!("is up to `{main}`, whose network this service shares; move it there"),
            )?;
        }
        let volumes_from =
            fields.get("volumes_from", |node| node.each(|it| self.lender(it)))?.unwrap_or_default();
        let main = network.clone().or(volumes_from.first().map(|(name, _)| name.clone()));
        Ok(main.map(|of| Sidecar {
            of,
            shares_network: network.is_some(),
            volumes_from,
            reaches_host: false,
        }))
    }

    fn lender(&self, node: &Node) -> Result<(String, bool), Error> {
        let (name, mode) = node.text()?.split_once(':').unwrap_or((node.text()?, "rw"));
        match mode {
            _ if name == "container" => Err(node.at.error(
                "a container of another's making may be on any host; name a service of this file",
            )),
            "ro" | "rw" => Ok((self.other_service(name, node)?, mode == "ro")),
            _ => Err(node.expected("SERVICE, SERVICE:ro or SERVICE:rw")),
        }
    }

    fn other_service(&self, name: &str, node: &Node) -> Result<String, Error> {
        let service = self.root.get("services").and_then(|it| it.get(name));
        match service.map(|it| it.text_at("runtime")) {
            None => Err(node.at.error(unknown("service", name, self.services.iter().copied()))),
            Some(Some("process")) => {
                Err(node.at.error(format!("`{name}` is a process, and only containers can share")))
            }
            Some(_) => Ok(name.into()),
        }
    }
}

/// Fills in what takes the other services to know. Their dependencies must have no cycle.
pub(super) fn complete(specs: &mut [ServiceSpec]) {
    let positions: BTreeMap<_, _> =
        specs.iter().enumerate().map(|(at, it)| (it.name.name.clone(), at)).collect();
    let mut project = Sidecars { specs, positions };
    (0..project.specs.len()).for_each(|at| project.keep_lenders_together(at));
    // Each pass carries a fact one service further along a chain.
    while (0..project.specs.len()).any(|at| project.follow_others(at)) {}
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

    /// A task that shares with several services needs a task of each on its node. So one of those is
    /// made a sidecar of the other, that shares nothing and is only placed beside it.
    fn keep_lenders_together(&mut self, at: usize) {
        let Some(sidecar) = self.specs[at].template.sidecar().cloned() else { return };
        for (lender, _) in &sidecar.volumes_from {
            let (mut main, mut other) =
                (self.leader(&sidecar.of).to_owned(), self.leader(lender).to_owned());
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
    fn follow_others(&mut self, at: usize) -> bool {
        let spec = &self.specs[at];
        let Some(sidecar) = spec.template.sidecar() else { return false };
        let others = sidecar.volumes_from.iter().map(|(name, _)| name).chain([&sidecar.of]);
        let reaches_host = others
            .into_iter()
            .any(|name| sidecar.reaches_host_through(name, &self.spec(name).template));
        let is_open = sidecar.shares_anything() && spec.scale.is_none() && !spec.template.singleton;
        let main = self.spec(&sidecar.of);
        let is_global = is_open && main.scale == Some(Scale::Global);
        let follows_scale = is_open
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
