//! A service's `build`.

use std::collections::BTreeMap;

use mesh_core::{graph::find_cycle, model::platform_architecture};

use super::{context::Context, engine_keys::soft_and_hard};
use crate::{
    build::{Build, BuildSecret},
    error::Result,
    fields::Fields,
    long_form,
    yaml::{Map, Node},
};

const NO_ATTESTATIONS: &str = "the mesh stores images without attestations";
const IGNORED: &[(&str, &str)] = &[
    ("isolation", "this key is for Windows only"),
    ("provenance", NO_ATTESTATIONS),
    ("sbom", NO_ATTESTATIONS),
];
const AS_MOUNTED: &str = "set it with `--mount` in the Dockerfile";
const IGNORED_FOR_A_SECRET: &[(&str, &str)] =
    &[("uid", AS_MOUNTED), ("gid", AS_MOUNTED), ("mode", AS_MOUNTED)];

pub(super) fn read(cx: &mut Context, node: &Node) -> Result<Build> {
    let here = Node::string(".", &node.at);
    let build = node.fields(|fields| {
        fields.ignore(IGNORED, &mut cx.warnings);
        let mut build = Build {
            context: read_context(cx, fields.node("context").unwrap_or(&here))?,
            dockerfile: fields.non_empty("dockerfile")?,
            dockerfile_inline: fields.get("dockerfile_inline", Node::owned)?,
            target: fields.non_empty("target")?,
            network: fields.non_empty("network")?,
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
        fields.set("tags", &mut build.tags, |it| it.each(Node::image_name))?;
        fields.set("platforms", &mut build.platforms, |it| it.each(platform))?;
        fields.set("ulimits", &mut build.ulimits, ulimits)?;
        if fields.flag("privileged")? {
            build.entitlements.push("security.insecure".into());
        }
        read_inputs(cx, fields, &mut build).map(|()| build)
    })?;
    match build.dockerfile.is_some() && build.dockerfile_inline.is_some() {
        true => Err(node.error("set `dockerfile` or `dockerfile_inline`, not both")),
        false => Ok(build),
    }
}

/// What the build takes from the user's machine, besides its context.
fn read_inputs(cx: &mut Context, fields: &mut Fields, build: &mut Build) -> Result<()> {
    for (name, value) in fields.get("args", pairs)?.into_iter().flatten() {
        let value = value.map(|it| it.owned()).transpose()?;
        let value = value.or_else(|| cx.variables.get(&name).cloned());
        build.args.extend(value.map(|value| (name, value)));
    }
    fields.get("additional_contexts", |node| {
        for (name, value) in pairs(node)? {
            let value = value.ok_or_else(|| node.error(format!("`{name}` needs a value")))?;
            let is_service = value.text()?.starts_with("service:");
            let context = if is_service { value.owned() } else { read_context(cx, &value) }?;
            build.additional_contexts.insert(name, context);
        }
        Ok(())
    })?;
    for (id, path) in fields.get("ssh", pairs)?.into_iter().flatten() {
        let path = path.map(|it| it.path_text(cx.variables)).transpose()?;
        build.ssh.push(path.map_or(id.clone(), |path| format!("{id}={path}")));
    }
    let secrets = fields.get("secrets", |node| node.each(|it| read_secret(cx, it)))?;
    build.secrets.extend(secrets.into_iter().flatten());
    Ok(())
}

fn read_context(cx: &Context, node: &Node) -> Result<String> {
    if Build::is_url(node.text()?) { node.owned() } else { node.path_text(cx.variables) }
}

fn read_secret(cx: &mut Context, node: &Node) -> Result<(String, BuildSecret)> {
    let (source, target) = node.fields(|fields| {
        fields.ignore(IGNORED_FOR_A_SECRET, &mut cx.warnings);
        Ok((fields.node("source"), fields.node("target")))
    })?;
    let source = source.ok_or_else(|| node.missing("source"))?;
    let declaration = cx.declaration("secrets", source)?;
    let secret = match (declaration.get("file"), declaration.get("environment")) {
        (Some(file), _) => BuildSecret::File(file.path(cx.variables)?),
        (None, Some(variable)) => BuildSecret::Value(cx.secret_variable(variable)?),
        (None, None) => return Err(source.error("a build secret needs `file` or `environment`")),
    };
    Ok((target.unwrap_or(source).owned()?, secret))
}

/// From a mapping, a list of `NAME[=VALUE]`, or a single one.
fn pairs(node: &Node) -> Result<Vec<(String, Option<Node>)>> {
    let mut node = node.clone();
    long_form::listed(&mut node);
    long_form::pairs(&mut node)?;
    let value = |it: &Node| Some(it.clone()).filter(|it| !it.is_null());
    Ok(node.entries().map(|(name, it)| (name.clone(), value(it))).collect())
}

fn platform(node: &Node) -> Result<String> {
    platform_architecture(node.text()?)
        .ok_or_else(|| node.expected("a platform, such as linux/arm64"))?;
    node.owned()
}

fn ulimits(node: &Node) -> Result<Vec<String>> {
    let limits: Vec<_> = node.each_value(soft_and_hard)?;
    Ok(limits.iter().map(|(name, (soft, hard))| format!("{name}={soft}:{hard}")).collect())
}

/// Checks the `service:NAME` entries of `additional_contexts`.
pub(super) fn check_bases(builds: &BTreeMap<String, Build>, services: &Map) -> Result<()> {
    for (name, build) in builds {
        if let Some(base) = build.base_services().find(|it| !builds.contains_key(*it)) {
            return Err(services[name].0.error(format!(
                "`service:{base}` must name a service that is built too: one with `build` and no \
                 `image`, or any with `build` if you pass --build"
            )));
        }
    }
    let bases = |name: &String| builds[name].base_services().map(String::from).collect();
    find_cycle(builds.keys().cloned(), bases).map_or(Ok(()), |cycle| {
        Err(services[&cycle[0]].0.error(format!("build cycle: {}", cycle.join(" -> "))))
    })
}
