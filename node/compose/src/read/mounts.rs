//! A service's `volumes`.

use std::{collections::BTreeMap, fs, os::unix::fs::MetadataExt, path::Path};

use mesh_core::{
    ids::Digest,
    model::{
        BackupPolicy, File, MAX_FILE_BYTES, Mount, MountSource, NamedVolume, ServiceSpec,
        StandbyPolicy,
    },
};
use serde_json::json;

use super::{backup, context::Context, engine_keys, files::inner_path, standby};
use crate::{
    Position,
    complete::resource_name,
    error::Result,
    fields::Fields,
    source,
    swarm_template::{Facts, is_template},
    yaml::{Map, Node},
};

/// In a directory that is embedded in the revision.
const MAX_COPIED_ENTRIES: usize = 256;
/// For all the embedded files of one deploy, which is a single write to the catalog.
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
    extension: Extension,
}

/// The `x-mesh` of a mount or of its volume.
#[derive(Default)]
struct Extension {
    /// Every node sees the same data.
    shared: bool,
    /// An old and a new task may use it at the same time.
    concurrent: bool,
    backup: BackupPolicy,
    /// Where the file has changed `backup`.
    backup_at: Option<Position>,
    standby: Option<(StandbyPolicy, Position)>,
}

impl Extension {
    fn add(&mut self, fields: &mut Fields) -> Result<()> {
        fields.nested("x-mesh", |fields| {
            self.shared |= fields.flag("shared")?;
            self.concurrent |= fields.flag("concurrent")?;
            let given = backup::read(fields, &mut self.backup)?.map(|it| it.at.clone());
            self.backup_at = given.or(self.backup_at.take());
            fields.set("standby", &mut self.standby, |node| {
                Ok(standby::read(node)?.map(|it| (it, node.at.clone())))
            })
        })
    }
}

pub(super) fn read(cx: &mut Context, fields: &mut Fields, spec: &mut ServiceSpec) -> Result<()> {
    fields.get("volumes", |node| node.each(|item| read_mount(cx, item, spec)))?;
    spec.template.mounts.sort_by(|a, b| a.target.cmp(&b.target));
    Ok(())
}

fn read_mount(cx: &mut Context, node: &Node, spec: &mut ServiceSpec) -> Result<()> {
    let mut extension = Extension::default();
    let (kind, read_only) = node.fields(|fields| {
        for key in ["source", "target", "bind", "volume", "tmpfs"] {
            fields.node(key);
        }
        fields.ignore(&[("consistency", "this key is for macOS only")], &mut cx.warnings);
        let kinds = [("volume", Kind::Volume), ("bind", Kind::Bind), ("tmpfs", Kind::Tmpfs)];
        let kind = fields.get("type", |node| node.one_of(&kinds))?.unwrap_or(Kind::Volume);
        extension.backup.enabled = kind == Kind::Volume;
        extension.add(fields)?;
        Ok((kind, fields.flag("read_only")?))
    })?;
    let target = node.get("target").ok_or_else(|| node.missing("target"))?;
    let mut entry = Entry { node, target: target.owned()?, read_only, extension };
    if spec.template.container().is_none() {
        fit_to_process(cx, &mut entry, kind, target)?;
    } else if !entry.target.starts_with('/') {
        entry.target.insert(0, '/');
    }
    if let Some((_, at)) = entry.extension.standby.as_ref().filter(|_| kind != Kind::Volume) {
        return Err(at.error("only a volume can have a standby; put the data in a named volume"));
    }
    let source = match kind {
        Kind::Volume => read_volume(cx, &mut entry, spec)?,
        Kind::Bind => match read_bind(cx, &mut entry, spec)? {
            Some(source) => source,
            None => return Ok(()),
        },
        Kind::Tmpfs => return tmpfs(&entry, spec),
    };
    record_backup(&entry, &source, spec)?;
    record_standby(&entry, &source, spec)?;
    let Entry { target, extension: Extension { shared, concurrent, .. }, .. } = entry;
    spec.settings.concurrent.extend(concurrent.then(|| target.clone()));
    let is_copy = matches!(source, MountSource::Copy(_));
    if read_only && !is_copy && spec.template.container().is_none() {
        return Err(node.error(
            "read-only cannot be enforced for a process; use `configs`, or file permissions",
        ));
    }
    spec.template.mounts.push(Mount { source, target, read_only, shared });
    Ok(())
}

fn record_backup(entry: &Entry, source: &MountSource, spec: &mut ServiceSpec) -> Result<()> {
    let Extension { shared, backup, backup_at: Some(at), .. } = &entry.extension else {
        return Ok(());
    };
    let key = match source {
        _ if *shared && backup.enabled => {
            return Err(at.error("shared storage is not backed up; do that where it is served"));
        }
        // Even the default is recorded, because a project that expires has another.
        MountSource::Volume(volume) => &volume.name,
        MountSource::Bind { path, .. } if backup.enabled && !entry.read_only => path,
        MountSource::Bind { .. } | MountSource::Copy(_) if backup.enabled => {
            return Err(at.error("only a writable bind mount can be backed up"));
        }
        _ => return Ok(()),
    };
    spec.settings.backups.insert(key.clone(), backup.clone());
    Ok(())
}

fn record_standby(entry: &Entry, source: &MountSource, spec: &mut ServiceSpec) -> Result<()> {
    let (Some((policy, at)), MountSource::Volume(volume)) = (&entry.extension.standby, source)
    else {
        return Ok(());
    };
    if entry.extension.shared {
        return Err(at.error("every node already sees shared storage, so it needs no standby"));
    }
    spec.settings.standbys.insert(volume.name.clone(), *policy);
    Ok(())
}

fn fit_to_process(cx: &Context, entry: &mut Entry, kind: Kind, target: &Node) -> Result<()> {
    let has_options =
        |key: &&str| entry.node.get(key).is_some_and(|it| it.entries().next().is_some());
    if let Some(key) = ["bind", "volume"]
        .into_iter()
        .find(has_options)
        .or((kind == Kind::Tmpfs).then_some("tmpfs"))
    {
        return Err(entry.node.error(format!("`{key}` cannot be enforced for a process")));
    }
    let source = entry.node.get("source").filter(|_| kind == Kind::Bind);
    entry.target = match source.map(|source| source.path_text(cx.variables)).transpose()? {
        Some(path) if entry.target.trim_end_matches('/') == path => path,
        _ => inner_path(target)?,
    };
    Ok(())
}

fn read_volume(cx: &mut Context, entry: &mut Entry, spec: &ServiceSpec) -> Result<MountSource> {
    let mut volume = match entry.node.get("source") {
        Some(source) => declared_volume(cx, source, &mut entry.extension, spec)?,
        // Compose keeps an anonymous volume across updates, so it needs a stable name.
        None => {
            let (service, place) = (&spec.name.name, Digest::of(entry.target.as_bytes()).short());
            let name = format!("{}_{service}_{place}_{}", cx.project, NamedVolume::SLOT);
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
    if entry.extension.shared && spec.template.container().is_none() {
        return Err(entry
            .node
            .error("a process cannot use a shared named volume; use a bind mount"));
    }
    Ok(MountSource::Volume(volume))
}

fn declared_volume(
    cx: &mut Context,
    reference: &Node,
    extension: &mut Extension,
    spec: &ServiceSpec,
) -> Result<NamedVolume> {
    let declaration = cx.declaration("volumes", reference)?;
    let name = resource_name(cx.project, reference.text()?, declaration);
    let volume = declaration.fields(|fields| {
        extension.add(fields)?;
        fields.get("name", Node::text)?;
        Ok(NamedVolume {
            name: with_plain_placeholders(name, spec).map_err(|why| declaration.error(why))?,
            external: fields.flag("external")?,
            driver: fields.get("driver", Node::owned)?.filter(|driver| driver != "local"),
            driver_options: fields.get("driver_opts", Node::texts)?.unwrap_or_default(),
            labels: fields.get("labels", Node::texts)?.unwrap_or_default(),
            ..NamedVolume::default()
        })
    })?;
    if spec.template.container().is_none()
        && (volume.driver.is_some() || !volume.driver_options.is_empty())
    {
        return Err(declaration.error(
            "`driver` and `driver_opts` cannot be enforced for a process; use a bind mount",
        ));
    }
    extension.shared |= volume
        .driver_options
        .get("type")
        .is_some_and(|it| NETWORK_FILE_SYSTEMS.contains(&it.as_str()));
    if let Some(driver) =
        declaration.get("driver").filter(|_| volume.driver.is_some() && !extension.shared)
    {
        let warning = "a task stays on the node where it first used this `driver`'s volume; if all \
                       nodes see the same data, set `x-mesh: {shared: true}`";
        cx.warn(driver, warning);
    }
    Ok(volume)
}

/// Whether a mount of the project other than `own` lets a task write to `path`, or inside it.
fn may_be_written(cx: &Context, own: &Node, path: &Path) -> bool {
    let services = cx.root.get("services").into_iter().flat_map(Node::entries);
    let mounts = services
        .flat_map(|(_, service)| service.items("volumes"))
        .filter(|it| !std::ptr::eq(*it, own));
    let is_writable =
        |it: &&Node| it.get("read_only").is_none_or(|it| !it.boolean().unwrap_or(false));
    let binds = mounts.filter(|it| it.text_at("type") == Some("bind")).filter(is_writable);
    let mut sources = binds.filter_map(|it| it.get("source")?.path(cx.variables).ok());
    sources.any(|source| source.starts_with(path) || path.starts_with(source))
}

/// Returns `None` for a small file, which is embedded in the template instead.
fn read_bind(
    cx: &mut Context,
    entry: &mut Entry,
    spec: &mut ServiceSpec,
) -> Result<Option<MountSource>> {
    let node = entry.node;
    let source = node.get("source").ok_or_else(|| node.missing("source"))?;
    let (mut propagation, mut relabel) = (None, None);
    if let Some(options) = node.get("bind") {
        options.fields(|fields| {
            propagation = fields.get("propagation", Node::owned)?;
            relabel =
                fields.get("selinux", |it| it.one_of(&[("z", "z"), ("Z", "Z")]))?.map(String::from);
            if fields.flag("create_host_path")? {
                let why = "meshnode reports a missing source instead of creating it";
                fields.ignore(&[("create_host_path", why)], &mut cx.warnings);
            }
            fields.refuse(&["recursive"], "is not supported; remove it")
        })?;
    }
    let (path, written) = (source.path_text(cx.variables)?, source.text()?);
    let is_data = entry.extension.shared || entry.extension.backup.enabled;
    if !written.starts_with(['/', '~']) && !is_data && path != entry.target {
        let is_unchanging = entry.read_only && !may_be_written(cx, node, path.as_ref());
        // A file that may be written is data, not configuration, if it is empty, binary or private.
        let is_configuration = |file: &File| {
            !file.content.is_empty() && file.uid.is_none() && str::from_utf8(&file.content).is_ok()
        };
        let file = small_file(path.as_ref()).filter(|it| is_unchanging || is_configuration(it));
        if let Some(file) = file {
            // Each task gets its own copy, so writes must fail unless they are declared disposable.
            let target = entry.target.clone();
            let is_disposable = spec.settings.disposable.remove(&target);
            if !entry.read_only && !is_disposable {
                let warning = format!(
                    "{written} is embedded in the revision, so it is mounted read-only; add `:ro` \
                     to confirm that. To keep what a task writes, use a volume or an absolute \
                     path. If the writes may be lost, list {target} under `x-mesh.disposable`"
                );
                cx.warn(node, warning);
            }
            let writable = !entry.read_only && is_disposable;
            spec.template.files.push(File { target, writable, ..file });
            return Ok(None);
        }
        if let Some(files) = is_unchanging.then(|| small_directory(path.as_ref())).flatten() {
            return Ok(Some(MountSource::Copy(files)));
        }
        if spec.template.container().is_some() {
            let warning = format!(
                "{written} is not sent to the nodes, so {path} must exist where the task runs. \
                 Only a small text file, or a small directory that no service writes to, is \
                 embedded in the revision"
            );
            cx.warn(node, warning);
        }
    }
    entry.extension.shared |=
        SYSTEM_PATHS.iter().any(|system| Path::new(&path).starts_with(system));
    Ok(Some(MountSource::Bind { path, propagation, relabel }))
}

/// Placement needs a volume's name but cannot render templates. So render it here, leaving simple
/// placeholders for the parts that vary between tasks.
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
        let allowed = "{{.Task.Slot}}, {{.Node.ID}} or {{.Node.Hostname}}";
        return Err(format!("a volume's name may vary only by a plain {allowed}"));
    }
    Ok(plain)
}

fn tmpfs(entry: &Entry, spec: &mut ServiceSpec) -> Result<()> {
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
    // Normalised as in git, so that another umask causes no update. A private file stays private.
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
    // An empty directory is meant to be filled later, so it is not embedded.
    Some(files).filter(|files| !files.is_empty())
}

/// A process's volume is a directory on its node, and a container's is in the Docker engine. So the
/// two would see different data under one name.
pub(super) fn refuse_mixed_sharing(specs: &[ServiceSpec], services: &Map) -> Result<()> {
    let mut in_container = BTreeMap::new();
    for spec in specs {
        let is_container = spec.template.container().is_some();
        for NamedVolume { name, .. } in spec.template.local_volumes() {
            if *in_container.entry(name).or_insert(is_container) != is_container {
                let why = format!(
                    "a process and a container cannot share the volume {name}; use a bind mount"
                );
                return Err(services[&spec.name.name].0.error(why));
            }
        }
    }
    Ok(())
}

/// The error points to the service that embeds the most.
pub(super) fn check_embedded_size(specs: &[ServiceSpec], services: &Map) -> Result<()> {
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
    Err(services[&largest.name.name].0.error(format!(
        "the project's configs, secrets and embedded mounts add up to {} KiB ({} KiB in this \
         service), and the limit is {} KiB; put some in an image, or use absolute paths",
        total >> 10,
        size(largest) >> 10,
        MAX_PROJECT_BYTES >> 10
    )))
}
