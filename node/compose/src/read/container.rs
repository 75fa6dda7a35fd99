//! The keys that only a container has, and how a process treats them.

use std::collections::BTreeMap;

use mesh_core::{
    codec::Since,
    model::{CheckTiming, Container, Image, ImagePin, PullPolicy, Ulimit},
};

use super::{
    build,
    context::Context,
    engine_keys::{self, ENGINE_KEYS, soft_and_hard},
    sidecar,
};
use crate::{Warning, error::Result, fields::Fields, yaml::Node};

const IGNORED: &[(&str, &str)] = &[
    ("mac_address", "each task gets its own address"),
    ("external_links", "services find each other by name on a shared network"),
    ("blkio_config", "disk I/O is not limited"),
    ("cpu_count", "this key is for Windows only"),
    ("cpu_percent", "this key is for Windows only"),
    ("credential_spec", "this key is for Windows only"),
    ("isolation", "this key is for Windows only"),
];

const IGNORED_FOR_A_PROCESS: &[(&str, &str)] = &[
    ("image", "a process runs on its host, from `command`"),
    ("build", "a process runs on its host, from `command`"),
    ("pull_policy", "a process has no image"),
    ("platform", "a process has no image; constrain `node.platform.arch` instead"),
    ("container_name", "a task is named after its slot"),
    ("init", "the keeper already reaps and stops all of a task's processes"),
    ("stdin_open", "a task's standard input is empty"),
    ("tty", "a task has no terminal"),
    ("annotations", "only container runtimes read them"),
];

pub(super) fn read(
    cx: &mut Context,
    fields: &mut Fields,
    name: &str,
    service: &Node,
    labels: &BTreeMap<String, String>,
) -> Result<Container> {
    fields.ignore(IGNORED, &mut cx.warnings);
    let named = fields.get("image", Node::image_name)?;
    let mut image = Image {
        name: named.clone().unwrap_or_else(|| format!("{}-{name}", cx.project).to_lowercase()),
        platform: fields.get("platform", Node::owned)?,
        pull: fields.get("pull_policy", pull_policy)?.unwrap_or_default(),
        pin: ImagePin::Unknown,
    };
    if named.is_some() && !cx.builds_all {
        let why = "the service has an `image`; to build it, run `deploy --build`";
        fields.ignore(&[("build", why)], &mut cx.warnings);
    } else if let Some(build) = fields.get("build", |it| build::read(cx, it))? {
        cx.builds.insert(name.into(), build);
    }
    if named.is_none() {
        // An image of that name in a registry would be someone else's.
        image.pull = PullPolicy::Never;
    }
    Ok(Container {
        image,
        replaces_entrypoint: service.get("entrypoint").is_some(),
        image_check: Some(CheckTiming::default()),
        hostname: fields.get("hostname", Node::owned)?,
        labels: labels.clone(),
        options: engine_keys::read(fields)?,
        sidecar: Since(sidecar::read(cx, fields)?),
        ..Container::default()
    })
}

/// For a process, warns about the container keys that make no difference, and refuses the rest.
pub(super) fn reject_for_process(fields: &mut Fields, warnings: &mut Vec<Warning>) -> Result<()> {
    fields.node("runtime");
    fields.ignore(IGNORED_FOR_A_PROCESS, warnings);
    let keys = ENGINE_KEYS.iter().map(|(key, ..)| *key).chain(IGNORED.iter().map(|(key, _)| *key));
    let keys = keys.chain(["dns", "hostname", "links", "volumes_from"]).filter(|key| {
        !["runtime", "ulimits"].contains(key)
            && IGNORED_FOR_A_PROCESS.iter().all(|(ignored, _)| ignored != key)
    });
    fields.refuse(&keys.collect::<Vec<_>>(), "cannot be enforced for a process; remove it")
}

/// A process's `ulimits`.
pub(super) fn open_files(node: &Node) -> Result<Option<Ulimit>> {
    if let Some((name, (at, _))) = node.map()?.iter().find(|(name, _)| *name != "nofile") {
        let why = format!("`{name}` cannot be enforced for a process; only `nofile` can");
        return Err(at.error(why));
    }
    let read = |node: &Node| match soft_and_hard(node)? {
        (soft @ 1.., hard) if soft <= hard => Ok(Ulimit { soft: soft as u64, hard: hard as u64 }),
        _ => Err(node.error("`soft` must be between 1 and `hard`")),
    };
    node.fields(|fields| fields.get("nofile", read))
}

fn pull_policy(node: &Node) -> Result<PullPolicy> {
    if node.text()?.starts_with("every_") {
        return Ok(PullPolicy::Always);
    }
    node.one_of(&[
        ("always", PullPolicy::Always),
        ("daily", PullPolicy::Always),
        ("weekly", PullPolicy::Always),
        ("missing", PullPolicy::Missing),
        ("if_not_present", PullPolicy::Missing),
        ("never", PullPolicy::Never),
        ("build", PullPolicy::Never),
    ])
}
