//! A service's `build`.

use std::collections::BTreeMap;

use mesh_core::{graph::find_cycle, model::platform_architecture};

use super::{Reader, container::image_name, engine_keys::soft_and_hard};
use crate::{
    Error,
    build::{Build, BuildSecret},
    fields::Fields,
    long_form,
    yaml::Node,
};

const NO_ATTESTATIONS: &str = "the mesh keeps an image without its attestations";
const IGNORED: &[(&str, &str)] = &[
    ("isolation", "it is for Windows"),
    ("provenance", NO_ATTESTATIONS),
    ("sbom", NO_ATTESTATIONS),
];
const AS_MOUNTED: &str = "the Dockerfile's `--mount` says that";
const IGNORED_OF_A_SECRET: &[(&str, &str)] =
    &[("uid", AS_MOUNTED), ("gid", AS_MOUNTED), ("mode", AS_MOUNTED)];

impl Reader<'_> {
    pub(super) fn build(&mut self, node: &Node) -> Result<Build, Error> {
        let here = Node::string(".", &node.at);
        let build = node.fields(|fields| {
            fields.ignore(IGNORED, &mut self.warnings);
            let mut build = Build {
                context: self.context(fields.node("context").unwrap_or(&here))?,
                dockerfile: fields.get("dockerfile", Node::owned)?.filter(|it| !it.is_empty()),
                dockerfile_inline: fields.get("dockerfile_inline", Node::owned)?,
                target: fields.get("target", Node::owned)?.filter(|it| !it.is_empty()),
                network: fields.get("network", Node::owned)?.filter(|it| !it.is_empty()),
                shm_size: fields.get("shm_size", Node::bytes)?,
                ..Build::default()
            };
            for (key, list) in [
                ("extra_hosts", &mut build.extra_hosts),
                ("entitlements", &mut build.entitlements),
                ("cache_from", &mut build.cache_from),
                ("cache_to", &mut build.cache_to),
            ] {
                fields.set(key, list, |it| it.each(Node::owned))?;
            }
            fields.set("no_cache_filter", &mut build.no_cache_filter, |it| {
                it.each(Node::owned).or_else(|_| Ok(vec![it.owned()?]))
            })?;
            fields.set("no_cache", &mut build.no_cache, Node::boolean)?;
            fields.set("pull", &mut build.pull, Node::boolean)?;
            fields.set("labels", &mut build.labels, Node::texts)?;
            fields.set("tags", &mut build.tags, |it| it.each(image_name))?;
            fields.set("platforms", &mut build.platforms, |it| it.each(platform))?;
            fields.set("ulimits", &mut build.ulimits, ulimits)?;
            if fields.get("privileged", Node::boolean)? == Some(true) {
                build.entitlements.push("security.insecure".into());
            }
            self.inputs(fields, &mut build).map(|()| build)
        })?;
        match build.dockerfile.is_some() && build.dockerfile_inline.is_some() {
            true => Err(node.at.error("give `dockerfile` or `dockerfile_inline`, not both")),
            false => Ok(build),
        }
    }

    /// What it takes from the caller's host, besides its context.
    fn inputs(&mut self, fields: &mut Fields, build: &mut Build) -> Result<(), Error> {
        for (name, value) in fields.get("args", pairs)?.into_iter().flatten() {
            let value = value
                .map(|it| it.owned())
                .transpose()?
                .or_else(|| self.variables.get(&name).cloned());
            build.args.extend(value.map(|value| (name, value)));
        }
        fields.get("additional_contexts", |node| {
            for (name, value) in pairs(node)? {
                let value =
                    value.ok_or_else(|| node.at.error(format!("`{name}` needs a value")))?;
                let is_service = value.text()?.starts_with("service:");
                build
                    .additional_contexts
                    .insert(name, if is_service { value.owned() } else { self.context(&value) }?);
            }
            Ok(())
        })?;
        for (id, path) in fields.get("ssh", pairs)?.into_iter().flatten() {
            let path = path.map(|it| it.path_text(self.variables)).transpose()?;
            build.ssh.push(path.map_or(id.clone(), |path| format!("{id}={path}")));
        }
        let secrets = fields.get("secrets", |node| node.each(|it| self.build_secret(it)))?;
        build.secrets.extend(secrets.into_iter().flatten());
        Ok(())
    }

    fn context(&self, node: &Node) -> Result<String, Error> {
        if Build::is_url(node.text()?) { node.owned() } else { node.path_text(self.variables) }
    }

    fn build_secret(&mut self, node: &Node) -> Result<(String, BuildSecret), Error> {
        let (source, target) = node.fields(|fields| {
            fields.ignore(IGNORED_OF_A_SECRET, &mut self.warnings);
            Ok((fields.node("source"), fields.node("target")))
        })?;
        let source = source.ok_or_else(|| node.at.error("`source` is missing"))?;
        let declaration = self.declaration("secrets", source)?;
        let secret = match (declaration.get("file"), declaration.get("environment")) {
            (Some(file), _) => BuildSecret::File(file.path(self.variables)?),
            (None, Some(variable)) => {
                let name = variable.text()?;
                let value = self.variables.get(name).cloned();
                self.unreadable.extend(
                    value.is_none().then(|| variable.at.error(format!("{name} is not set"))),
                );
                BuildSecret::Value(value.unwrap_or_default())
            }
            (None, None) => {
                return Err(source.at.error(
                    "a build's secret needs a `file` or an `environment`, as it is built here",
                ));
            }
        };
        Ok((target.unwrap_or(source).owned()?, secret))
    }
}

/// From a mapping, a list of `NAME[=VALUE]`, or one such.
fn pairs(node: &Node) -> Result<Vec<(String, Option<Node>)>, Error> {
    let mut node = node.clone();
    long_form::listed(&mut node);
    long_form::pairs(&mut node)?;
    let value = |it: &Node| Some(it.clone()).filter(|it| !it.is_null());
    Ok(node.entries().map(|(name, it)| (name.clone(), value(it))).collect())
}

fn platform(node: &Node) -> Result<String, Error> {
    platform_architecture(node.text()?)
        .ok_or_else(|| node.expected("a platform, such as linux/arm64"))?;
    node.owned()
}

fn ulimits(node: &Node) -> Result<Vec<String>, Error> {
    node.map()?
        .iter()
        .map(|(name, (_, it))| {
            soft_and_hard(it).map(|(soft, hard)| format!("{name}={soft}:{hard}"))
        })
        .collect()
}

/// Returns a service whose `additional_contexts` cannot be had, and why.
pub(super) fn check_bases(builds: &BTreeMap<String, Build>) -> Result<(), (String, String)> {
    for (name, build) in builds {
        if let Some(base) = build.base_services().find(|it| !builds.contains_key(*it)) {
            let why = format!(
                "`service:{base}` must be a service that is built too: one with `build`, and with no `image` unless --build is given"
            );
            return Err((name.clone(), why));
        }
    }
    let bases = |name: &String| builds[name].base_services().map(String::from).collect();
    find_cycle(builds.keys().cloned(), bases).map_or(Ok(()), |cycle| {
        Err((cycle[0].clone(), format!("each is built from the next: {}", cycle.join(" -> "))))
    })
}
