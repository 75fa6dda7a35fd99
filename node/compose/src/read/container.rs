//! The keys that only a container has, and what becomes of them for a process.

use std::collections::BTreeMap;

use mesh_core::{
    codec::Since,
    model::{CheckTiming, Container, Image, ImagePin, PullPolicy, Ulimit},
};

use super::{
    Reader,
    engine_keys::{ENGINE_KEYS, soft_and_hard},
};
use crate::{Error, Warning, fields::Fields, yaml::Node};

const IGNORED: &[(&str, &str)] = &[
    ("mac_address", "each task gets an address of its own"),
    ("external_links", "only services that share a network find each other, by their own names"),
    ("blkio_config", "disk I/O is not limited"),
    ("cpu_count", "it is for Windows"),
    ("cpu_percent", "it is for Windows"),
    ("credential_spec", "it is for Windows"),
    ("isolation", "it is for Windows"),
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

impl Reader<'_> {
    pub(super) fn container(
        &mut self,
        fields: &mut Fields,
        name: &str,
        service: &Node,
        labels: &BTreeMap<String, String>,
    ) -> Result<Container, Error> {
        fields.ignore(IGNORED, &mut self.warnings);
        let named = fields.get("image", image_name)?;
        let mut image = Image {
            name: named
                .clone()
                .unwrap_or_else(|| format!("{}-{name}", self.project).to_lowercase()),
            platform: fields.get("platform", Node::owned)?,
            pull: fields.get("pull_policy", pull_policy)?.unwrap_or_default(),
            pin: ImagePin::Unknown,
        };
        if named.is_some() && !self.builds_all {
            fields.ignore(
                &[("build", "the service has an `image`, which only `deploy --build` builds")],
                &mut self.warnings,
            );
        } else if let Some(build) = fields.get("build", |it| self.build(it))? {
            self.builds.insert(name.into(), build);
        }
        if named.is_none() {
            // A registry's image of that name would be a stranger's.
            image.pull = PullPolicy::Never;
        }
        Ok(Container {
            image,
            replaces_entrypoint: service.get("entrypoint").is_some(),
            image_check: Some(CheckTiming::default()),
            hostname: fields.get("hostname", Node::owned)?,
            labels: labels.clone(),
            options: self.engine_options(fields)?,
            sidecar: Since(self.sidecar(fields)?),
            ..Container::default()
        })
    }
}

/// For a process, warns of the keys that make no difference and refuses the rest.
pub(super) fn set_aside(fields: &mut Fields, warnings: &mut Vec<Warning>) -> Result<(), Error> {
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
pub(super) fn open_files(node: &Node) -> Result<Option<Ulimit>, Error> {
    if let Some((name, (at, _))) = node.map()?.iter().find(|(name, _)| *name != "nofile") {
        return Err(
            at.error(format!("`{name}` cannot be enforced for a process; only `nofile` can"))
        );
    }
    let read = |node: &Node| match soft_and_hard(node)? {
        (soft @ 1.., hard) if soft <= hard => Ok(Ulimit { soft: soft as u64, hard: hard as u64 }),
        _ => Err(node.at.error("`soft` must be from 1 to `hard`")),
    };
    node.fields(|fields| fields.get("nofile", read))
}

pub(super) fn image_name(node: &Node) -> Result<String, Error> {
    let name = node.text()?;
    let allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@".contains(c);
    let is_whole = !name.split(['/', ':', '@']).any(|part| ["", ".", ".."].contains(&part));
    if name.chars().all(allowed) && is_whole {
        return Ok(name.into());
    }
    Err(node.expected("an image, as [REGISTRY/]NAME[:TAG], with its variables set"))
}

fn pull_policy(node: &Node) -> Result<PullPolicy, Error> {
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
