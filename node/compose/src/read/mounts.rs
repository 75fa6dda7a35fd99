//! A service's `volumes`.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use mesh_core::{
    ids::Digest,
    model::{File, MAX_FILE_BYTES, Mount, MountSource, NamedVolume, ServiceSpec},
};
use serde_json::json;

use super::{Reader, engine_keys, files::inner_path};
use crate::{
    Error,
    complete::resource_name,
    fields::Fields,
    source,
    swarm_template::{Facts, is_template},
    yaml::Node,
};

/// In a directory that travels with the revision.
const MAX_COPIED_ENTRIES: usize = 256;
/// Of all the files of one deploy, which is one write to the catalog.
const MAX_PROJECT_BYTES: usize = 3 << 20;
const NETWORK_FILE_SYSTEMS: &[&str] = &["nfs", "nfs4", "cifs", "smb3", "ceph", "glusterfs"];
/// Every host has these, and no service keeps its data there.
const SYSTEM_PATHS: &[&str] = &[
    "/proc",
    "/sys",
    "/dev",
    "/run",
    "/var/run",
    "/lib/modules",
    "/etc/localtime",
    "/etc/timezone",
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Volume,
    Bind,
    Tmpfs,
}

/// One entry in its long form.
struct Entry<'a> {
    node: &'a Node,
    target: String,
    read_only: bool,
    sharing: Sharing,
}

/// The `x-mesh` of a mount or of its volume.
#[derive(Clone, Copy, Default)]
struct Sharing {
    /// Every node sees the same data.
    shared: bool,
    /// An old and a new task may have it at once.
    concurrent: bool,
}

impl Sharing {
    fn add(&mut self, fields: &mut Fields) -> Result<(), Error> {
        fields.nested("x-mesh", |fields| {
            self.shared |= fields.get("shared", Node::boolean)? == Some(true);
            self.concurrent |= fields.get("concurrent", Node::boolean)? == Some(true);
            Ok(())
        })?;
        Ok(())
    }
}

impl Reader<'_> {
    pub(super) fn mounts(
        &mut self,
        fields: &mut Fields,
        spec: &mut ServiceSpec,
    ) -> Result<(), Error> {
        fields.get("volumes", |node| node.each(|item| self.mount(item, spec)))?;
        spec.template.mounts.sort_by(|a, b| a.target.cmp(&b.target));
        Ok(())
    }

    fn mount(&mut self, node: &Node, spec: &mut ServiceSpec) -> Result<(), Error> {
        let mut sharing = Sharing::default();
        let (kind, read_only) = node.fields(|fields| {
            for key in ["source", "target", "bind", "volume", "tmpfs"] {
                fields.node(key);
            }
            fields.ignore(&[("consistency", "it is for macOS")], &mut self.warnings);
            let kinds = [("volume", Kind::Volume), ("bind", Kind::Bind), ("tmpfs", Kind::Tmpfs)];
            let kind = fields.get("type", |node| node.one_of(&kinds))?.unwrap_or(Kind::Volume);
            sharing.add(fields)?;
            Ok((kind, fields.get("read_only", Node::boolean)? == Some(true)))
        })?;
        let target = node.get("target").ok_or_else(|| node.at.error("`target` is missing"))?;
        let mut entry = Entry { node, target: target.owned()?, read_only, sharing };
        if spec.template.container().is_none() {
            self.fit_to_process(&mut entry, kind, target)?;
        } else if !entry.target.starts_with('/') {
            entry.target.insert(0, '/');
        }
        let source = match kind {
            Kind::Volume => self.volume(&mut entry, spec)?,
            Kind::Bind => match self.bind(&mut entry, spec)? {
                Some(source) => source,
                None => return Ok(()),
            },
            Kind::Tmpfs => return tmpfs(&entry, spec),
        };
        let Entry { target, sharing: Sharing { shared, concurrent }, .. } = entry;
        spec.settings.concurrent.extend(concurrent.then(|| target.clone()));
        let is_copy = matches!(source, MountSource::Copy(_));
        if read_only && !is_copy && spec.template.container().is_none() {
            return Err(node.at.error(
                "read-only cannot be enforced for a process; use `configs`, or file permissions",
            ));
        }
        spec.template.mounts.push(Mount { source, target, read_only, shared });
        Ok(())
    }

    fn fit_to_process(&self, entry: &mut Entry, kind: Kind, target: &Node) -> Result<(), Error> {
        let has_options =
            |key: &&str| entry.node.get(key).is_some_and(|it| it.entries().next().is_some());
        if let Some(key) = ["bind", "volume"]
            .into_iter()
            .find(has_options)
            .or((kind == Kind::Tmpfs).then_some("tmpfs"))
        {
            return Err(entry.node.at.error(format!("`{key}` cannot be enforced for a process")));
        }
        let source = entry.node.get("source").filter(|_| kind == Kind::Bind);
        entry.target = match source.map(|source| source.path_text(self.variables)).transpose()? {
            Some(path) if entry.target.trim_end_matches('/') == path => path,
            _ => inner_path(target)?,
        };
        Ok(())
    }

    fn volume(&mut self, entry: &mut Entry, spec: &ServiceSpec) -> Result<MountSource, Error> {
        let mut volume = match entry.node.get("source") {
            Some(source) => self.declared_volume(source, &mut entry.sharing, spec)?,
            // Compose keeps an anonymous volume through an update, so it needs a name to be kept by.
            None => {
                let (service, place) =
                    (&spec.name.name, Digest::of(entry.target.as_bytes()).short());
                let name = format!("{}_{service}_{place}_{}", self.project, NamedVolume::SLOT);
                NamedVolume { name, ..NamedVolume::default() }
            }
        };
        if let Some(options) = entry.node.get("volume") {
            options.fields(|fields| {
                volume.subpath = fields.get("subpath", Node::owned)?;
                volume.labels.extend(fields.get("labels", Node::texts)?.unwrap_or_default());
                fields.set("nocopy", &mut volume.no_copy, Node::boolean)
            })?;
        }
        if entry.sharing.shared && spec.template.container().is_none() {
            return Err(entry
                .node
                .at
                .error("a process's named volume is local; bind-mount the shared storage"));
        }
        Ok(MountSource::Volume(volume))
    }

    fn declared_volume(
        &mut self,
        reference: &Node,
        sharing: &mut Sharing,
        spec: &ServiceSpec,
    ) -> Result<NamedVolume, Error> {
        let declaration = self.declaration("volumes", reference)?;
        let name = resource_name(self.project, reference.text()?, declaration);
        let volume = declaration.fields(|fields| {
            sharing.add(fields)?;
            fields.get("name", Node::text)?;
            Ok(NamedVolume {
                name: with_plain_placeholders(name, spec)
                    .map_err(|why| declaration.at.error(why))?,
                external: fields.get("external", Node::boolean)? == Some(true),
                driver: fields.get("driver", Node::owned)?.filter(|driver| driver != "local"),
                driver_options: fields.get("driver_opts", Node::texts)?.unwrap_or_default(),
                labels: fields.get("labels", Node::texts)?.unwrap_or_default(),
                ..NamedVolume::default()
            })
        })?;
        if spec.template.container().is_none()
            && (volume.driver.is_some() || !volume.driver_options.is_empty())
        {
            return Err(declaration.at.error(
                "`driver` and `driver_opts` cannot be enforced for a process; use a bind mount",
            ));
        }
        sharing.shared |= volume
            .driver_options
            .get("type")
            .is_some_and(|it| NETWORK_FILE_SYSTEMS.contains(&it.as_str()));
        if let Some(driver) =
            declaration.get("driver").filter(|_| volume.driver.is_some() && !sharing.shared)
        {
            self.warn(
                driver,
                "a task stays on the node where it first used this `driver`'s volume; if every node \
                 sees the same data, say so with `x-mesh: {shared: true}`",
            );
        }
        Ok(volume)
    }

    /// Whether a mount of the project other than `own` lets a task write in or around `path`.
    fn may_be_written(&self, own: &Node, path: &Path) -> bool {
        let services = self.root.get("services").into_iter().flat_map(Node::entries);
        let mounts = services
            .flat_map(|(_, service)| service.items("volumes"))
            .filter(|it| !std::ptr::eq(*it, own));
        let is_writable =
            |it: &&Node| it.get("read_only").is_none_or(|it| !it.boolean().unwrap_or(false));
        let binds = mounts.filter(|it| it.text_at("type") == Some("bind")).filter(is_writable);
        let mut sources = binds.filter_map(|it| it.get("source")?.path(self.variables).ok());
        sources.any(|source| source.starts_with(path) || path.starts_with(source))
    }

    /// Nothing if it is a small file, which has become one of the template's.
    fn bind(
        &mut self,
        entry: &mut Entry,
        spec: &mut ServiceSpec,
    ) -> Result<Option<MountSource>, Error> {
        let node = entry.node;
        let source = node.get("source").ok_or_else(|| node.at.error("`source` is missing"))?;
        let (mut propagation, mut relabel) = (None, None);
        if let Some(options) = node.get("bind") {
            options.fields(|fields| {
                propagation = fields.get("propagation", Node::owned)?;
                relabel = fields
                    .get("selinux", |it| it.one_of(&[("z", "z"), ("Z", "Z")]))?
                    .map(String::from);
                if fields.get("create_host_path", Node::boolean)? == Some(true) {
                    let why = "a missing source is an error, and never an empty directory";
                    fields.ignore(&[("create_host_path", why)], &mut self.warnings);
                }
                fields.refuse(&["recursive"], "is not supported; remove it")
            })?;
        }
        let (path, written) = (source.path_text(self.variables)?, source.text()?);
        if !written.starts_with(['/', '~']) && !entry.sharing.shared && path != entry.target {
            let is_settled = !self.may_be_written(node, path.as_ref());
            // What is empty, binary or private, and may be written, is data and no setting.
            let is_setting = |file: &File| {
                !file.content.is_empty()
                    && file.uid.is_none()
                    && str::from_utf8(&file.content).is_ok()
            };
            if let Some(file) = small_file(path.as_ref()).filter(|it| {
                if entry.read_only { is_settled || is_setting(it) } else { is_setting(it) }
            }) {
                // Each task gets a copy, so a write has to fail unless the file says that it may be lost.
                let is_disposable = spec.settings.disposable.remove(&entry.target);
                if !entry.read_only && !is_disposable {
                    self.warn(node, format!(
                        "{written} is embedded in the revision, so it is mounted read-only; add `:ro` to \
                         say so. To keep what a task writes, use a volume or an absolute path. If that \
                         may be lost, list {} under `x-mesh.disposable`",
                        entry.target
                    ));
                }
                let writable = !entry.read_only && is_disposable;
                spec.template.files.push(File { target: entry.target.clone(), writable, ..file });
                return Ok(None);
            }
            if let Some(files) =
                (entry.read_only && is_settled).then(|| small_directory(path.as_ref())).flatten()
            {
                return Ok(Some(MountSource::Copy(files)));
            }
            if spec.template.container().is_some() {
                self.warn(node, format!(
                    "{written} is not sent to the nodes, so {path} must exist where the task runs; only a \
                     small text file, or a small directory that no service writes to, travels with the revision"
                ));
            }
        }
        entry.sharing.shared |=
            SYSTEM_PATHS.iter().any(|system| Path::new(&path).starts_with(system));
        Ok(Some(MountSource::Bind { path, propagation, relabel }))
    }
}

/// Placement must know a volume's name, and runs no templates. So all that varies between tasks
/// is left as the few placeholders that it can fill in.
fn with_plain_placeholders(name: String, spec: &ServiceSpec) -> Result<String, String> {
    if !is_template(&name) {
        return Ok(name);
    }
    const UNKNOWN: &str = "{{unknown}}";
    let facts = |slot: &str| Facts {
        slot: slot.into(),
        node_id: NamedVolume::NODE_ID.into(),
        node_name: NamedVolume::NODE_NAME,
        service_id: UNKNOWN.into(),
        task_id: UNKNOWN.into(),
        ..Facts::sample(&spec.name, &spec.settings.labels)
    };
    let plain = facts(NamedVolume::SLOT).render(&name)?;
    let is_faithful =
        |slot: &&str| facts(slot).render(&name) == Ok(plain.replace(NamedVolume::SLOT, slot));
    if plain.contains(UNKNOWN) || !["1", "2", "3"].iter().all(is_faithful) {
        return Err("a volume's name may vary only by a plain {{.Task.Slot}}, {{.Node.ID}} or {{.Node.Hostname}}".into());
    }
    Ok(plain)
}

fn tmpfs(entry: &Entry, spec: &mut ServiceSpec) -> Result<(), Error> {
    let mut options = Vec::from_iter(entry.read_only.then(|| "ro".to_owned()));
    if let Some(node) = entry.node.get("tmpfs") {
        node.fields(|fields| {
            options.extend(fields.get("size", Node::bytes)?.map(|size| format!("size={size}")));
            options.extend(fields.get("mode", Node::mode)?.map(|mode| format!("mode={mode:o}")));
            Ok(())
        })?;
    }
    let option = engine_keys::at("HostConfig.Tmpfs", json!({&entry.target: options.join(",")}));
    if let Some(container) = spec.template.container_mut() {
        container.options.insert(format!("tmpfs at {}", entry.target), option);
    }
    Ok(())
}

fn small_file(path: &Path) -> Option<File> {
    let metadata = fs::metadata(path).ok().filter(fs::Metadata::is_file)?;
    let content = source::read_bytes(path, MAX_FILE_BYTES as u64).ok()?.into();
    // As in git, so that another checkout's umask is no reason for an update. But a private file stays so.
    let mode = if metadata.mode() & 0o100 == 0 { 0o644 } else { 0o755 };
    Some(match metadata.mode() & 0o077 {
        0 => File { content, mode: mode & 0o700, uid: Some(metadata.uid()), ..File::default() },
        _ => File { content, mode, ..File::default() },
    })
}

fn small_directory(root: &Path) -> Option<Vec<File>> {
    let (mut files, mut unvisited) = (Vec::new(), vec![root.to_owned()]);
    let (mut entries_left, mut bytes_left) = (MAX_COPIED_ENTRIES, MAX_FILE_BYTES);
    while let Some(directory) = unvisited.pop() {
        for entry in fs::read_dir(directory).ok()? {
            let path = entry.ok()?.path();
            entries_left = entries_left.checked_sub(1)?;
            if path.is_dir() {
                unvisited.push(path);
                continue;
            }
            let file = small_file(&path)?;
            bytes_left = bytes_left.checked_sub(file.content.len())?;
            files.push(File { target: path.strip_prefix(root).ok()?.to_str()?.into(), ..file });
        }
    }
    files.sort_by(|a, b| a.target.cmp(&b.target));
    // An empty one is there to be filled by something else.
    Some(files).filter(|files| !files.is_empty())
}

/// A process's volume is a directory of its node, and a container's is the engine's. Returns a
/// service that would see other data than it expects, and the message.
pub(super) fn refuse_mixed_sharing(specs: &[ServiceSpec]) -> Result<(), (String, String)> {
    let mut in_container = BTreeMap::new();
    for spec in specs {
        let is_container = spec.template.container().is_some();
        for NamedVolume { name, .. } in spec.template.local_volumes() {
            if *in_container.entry(name).or_insert(is_container) != is_container {
                let why = format!(
                    "a process and a container cannot share the volume {name}; use a bind mount"
                );
                return Err((spec.name.name.clone(), why));
            }
        }
    }
    Ok(())
}

/// Returns the service with the most, and the message.
pub(super) fn refuse_bulk(specs: &[ServiceSpec]) -> Result<(), (String, String)> {
    let size = |spec: &ServiceSpec| -> usize {
        let copied = spec.template.mounts.iter().flat_map(|mount| match &mount.source {
            MountSource::Copy(files) => &files[..],
            _ => &[],
        });
        spec.template.files.iter().chain(copied).map(|file| file.content.len()).sum()
    };
    let total: usize = specs.iter().map(size).sum();
    let Some(largest) =
        specs.iter().max_by_key(|it| size(it)).filter(|_| total > MAX_PROJECT_BYTES)
    else {
        return Ok(());
    };
    let why = format!(
        "the services' configs, secrets and small mounts take {} KiB together, {} of them here, and the \
         limit is {}; put some in an image, or mount them by an absolute path",
        total >> 10,
        size(largest) >> 10,
        MAX_PROJECT_BYTES >> 10
    );
    Err((largest.name.name.clone(), why))
}
