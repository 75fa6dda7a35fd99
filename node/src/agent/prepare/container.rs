//! Preparing a container: its image, its files, its networks, and the container itself.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, chown},
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use bollard::{
    Docker,
    models::{ContainerInspectResponse, HealthConfig},
    query_parameters::CreateContainerOptions,
};
use mesh_core::{
    agent::Findings,
    codec::Since,
    model::{CheckTiming, Container, Healthcheck, Intent, LifecycleHook, MountSource},
};
use mesh_engine::{Engine, explain, found};
use mesh_keeper::engine::{containers, request::Request};
use mesh_os::data_dir::create_private;
use mesh_wire::keeper::{HookCommand, Launch, Workload};

use super::{DEFAULT_PATH, Preparation, Prepared, home, recipe, sidecar, wiring};
use crate::agent::{host::EngineInfo, image};

const KNOWN_PROGRAMS: usize = 1024;
/// An older engine would silently mount the whole volume.
const SUBPATH_API: usize = 45;

pub async fn prepare(task: &Arc<Preparation>, container: &Container) -> Result<Prepared> {
    let (host, assignment, template) = (&task.host, &task.assignment, &task.assignment.template);
    let EngineInfo { address, logs_to_json_files, uses_selinux, flaws } =
        &host.engine_info().await?;
    let has_files = !template.files.is_empty()
        || template.mounts.iter().any(|it| matches!(it.source, MountSource::Copy(_)));
    // A flawed engine's node is on the overlay only if the engine started after the daemon.
    let is_on_overlay = template.is_networked() && task.node.profile.underlay.is_some();
    if let Some(flaw) = flaws.iter().find(|it| is_on_overlay || has_files && it.hides_files()) {
        let or_else = if is_on_overlay {
            "; or restart meshnode to run without the container network"
        } else {
            ""
        };
        bail!("{flaw}; {}{or_else}", flaw.remedy());
    }
    let docker = &Engine::at(address).connect().await.map_err(explain)?;
    let image = image::find_or_fetch(&task.image_user(), docker, &container.image).await?;
    let shared_network = match template.sidecar().filter(|it| it.shares_network) {
        Some(sidecar) => Some(sidecar::shared_network(task, docker, sidecar).await?),
        None => None,
    };
    let this = task.clone();
    let written = tokio::task::spawn_blocking(move || write_container_files(&this)).await??;

    let hostname = container.hostname.as_ref().map(|it| task.facts().expand(it).into_owned());
    let config = image.config.unwrap_or_default();
    let existing = stopped_container(task, docker, shared_network.clone()).await?;
    let exposed = config.exposed_ports.unwrap_or_default();
    let mut wiring =
        wiring::wire(task, docker, container, hostname.as_ref(), &exposed, existing.as_ref())
            .await?;
    if let Some(mode) = shared_network {
        wiring.request["HostConfig"]["NetworkMode"] = mode.into();
    }
    let mut environment = task.environment();
    environment.extend(recipe::port_variable(template, |it| it));
    // As the engine would choose them: an entrypoint of the file's drops the image's command.
    let [entrypoint, command] = match container.replaces_entrypoint {
        true => [template.entrypoint.clone(), Vec::new()],
        false => [config.entrypoint, config.cmd].map(Option::unwrap_or_default),
    };
    let command = if template.command.is_empty() { command } else { template.command.clone() };
    let wrapper = Some(recipe::wrapper(template)).filter(|it| !it.is_empty());
    let request = Request {
        assignment,
        wrapped: wrapper.map(|it| [it, entrypoint, command].concat()),
        container,
        node: &task.node,
        image_id: image.id.as_deref().unwrap_or_default(),
        hostname,
        environment,
        written,
        image_volumes: config.volumes.unwrap_or_default(),
        networking: wiring.request,
        caps_engine_log: *logs_to_json_files,
        relabels: *uses_selinux,
        attached: assignment.is_one_off.then_some(task.has_terminal),
    };
    let created = match existing {
        Some(existing) => existing,
        None => create(task, docker, request).await?,
    };
    let id = created.id.clone().unwrap_or_default();
    if let Some(bridges) = wiring.bridges {
        bridges.connect_rest(docker, &id, &created).await?;
    }
    // Check only if a predecessor would be stopped first. Otherwise starting shows the same.
    if assignment.intent == Intent::Prepare {
        find_program(task, docker, &id, &created).await?;
    }

    let images_check = container.image_check.as_ref().zip(config.healthcheck);
    let images_check =
        images_check.and_then(|(timing, check)| Some(timing.applied_to(healthcheck(check)?)));
    let stop_signal =
        template.stop.signal.clone().or(config.stop_signal.filter(|it| !it.is_empty()));
    let hooks = |hooks: &[LifecycleHook]| {
        Since(hooks.iter().cloned().map(HookCommand::Container).collect())
    };
    Ok(Prepared {
        launch: Launch {
            workload: Workload::Container { engine: address.clone(), id },
            stop_signal: stop_signal.unwrap_or("SIGTERM".into()),
            grace: template.stop.grace,
            post_start: hooks(&template.post_start),
            pre_stop: hooks(&template.pre_stop),
        },
        findings: Findings {
            healthcheck: template.healthcheck.clone().or(images_check),
            endpoint: wiring.endpoint,
        },
        locks: wiring.locks,
    })
}

/// A restart in place reuses its container, with the files that it wrote before.
async fn stopped_container(
    task: &Preparation,
    docker: &Docker,
    shared_network: Option<String>,
) -> Result<Option<ContainerInspectResponse>> {
    let name = containers::name(&task.assignment);
    let Some(existing) = found(docker.inspect_container(&name, None).await)? else {
        return Ok(None);
    };
    // No keeper is watching it.
    let is_running = existing.state.as_ref().is_some_and(|it| it.running == Some(true));
    // The container whose network it shared has been recreated.
    let network = existing.host_config.as_ref().and_then(|it| it.network_mode.clone());
    if is_running || shared_network.is_some() && shared_network != network {
        return containers::remove(docker, &name).await.map(|()| None);
    }
    Ok(Some(existing))
}

async fn create(
    task: &Preparation,
    docker: &Docker,
    request: Request<'_>,
) -> Result<ContainerInspectResponse> {
    let name = containers::name(&task.assignment);
    for mount in &task.assignment.template.mounts {
        let MountSource::Volume(volume) = &mount.source else { continue };
        if volume.subpath.is_some() && docker.client_version().minor_version < SUBPATH_API {
            bail!("a volume's `subpath` needs Docker Engine 26 or later");
        }
        // The engine would make an empty one.
        let name = volume.name_at(task.assignment.slot, &task.node);
        if volume.external && found(docker.inspect_volume(&name).await)?.is_none() {
            bail!("the external volume {name} does not exist on this node");
        }
    }
    let options = CreateContainerOptions {
        name: Some(name.clone()),
        platform: request.container.image.platform.clone().unwrap_or_default(),
    };
    let created = docker.create_container(Some(options), request.body()?).await.map_err(explain)?;
    for warning in created.warnings {
        tracing::warn!("container engine warning for {name}: {warning}");
        let directory = task.host.data.task(task.assignment.task);
        let _ = mesh_log::note(&directory, &format!("container engine warning: {warning}"));
    }
    docker.inspect_container(&name, None).await.map_err(explain)
}

/// Writes the task's files where only the daemon's user can reach them, for the engine to mount.
fn write_container_files(task: &Preparation) -> Result<BTreeMap<String, PathBuf>> {
    task.check_bind_sources()?;
    let template = &task.assignment.template;
    let home = home(&task.host.data.task(task.assignment.task));
    create_private(&home).with_context(|| format!("cannot create {}", home.display()))?;
    let copies = template.mounts.iter().filter_map(|mount| match &mount.source {
        MountSource::Copy(files) => Some((&mount.target, files)),
        _ => None,
    });
    let targets = template.files.iter().map(|file| &file.target);
    let targets = targets.chain(copies.clone().map(|(target, _)| target)).cloned();
    let places: BTreeMap<_, _> =
        targets.zip((1u32..).map(|it| home.join(it.to_string()))).collect();
    task.once(|| {
        for file in &template.files {
            task.write_file(&places[&file.target], file, file.mode)?;
            chown(&places[&file.target], file.uid, file.gid).with_context(|| {
                format!(
                    "setting the `uid` or `gid` of {} requires meshnode to run as root",
                    file.target
                )
            })?;
        }
        for (root, file) in copies
            .clone()
            .flat_map(|(target, files)| files.iter().map(|file| (&places[target], file)))
        {
            let path = root.join(&file.target);
            fs::create_dir_all(path.parent().unwrap_or(root))?;
            for directory in path.ancestors().skip(1).take_while(|it| it.starts_with(root)) {
                fs::set_permissions(directory, Permissions::from_mode(0o755))?;
            }
            task.write_file(&path, file, file.mode)?;
            // Without root, the file keeps the daemon's user as its owner.
            let _ = chown(&path, file.uid, None);
        }
        // The engine cannot make a mount point inside what is read-only.
        let mounts = template.mounts.iter().map(|mount| match &mount.source {
            MountSource::Bind { path, .. } => (&mount.target, Path::new(path).is_file()),
            _ => (&mount.target, false),
        });
        for (target, is_file) in
            mounts.chain(template.files.iter().map(|file| (&file.target, true)))
        {
            let within = copies.clone().filter_map(|(outer, _)| {
                let inner = Path::new(target).strip_prefix(outer).ok()?;
                // With `..` the path would escape to the host.
                let is_inside = inner.components().all(|it| matches!(it, Component::Normal(_)));
                is_inside.then(|| places[outer].join(inner))
            });
            for point in within.filter(|point| !point.exists()) {
                fs::create_dir_all(point.parent().filter(|_| is_file).unwrap_or(&point))?;
                is_file.then(|| fs::write(&point, "")).transpose()?;
            }
        }
        Ok(())
    })?;
    Ok(places)
}

/// Searches for the program as the container runtime will.
async fn find_program(
    task: &Preparation,
    docker: &Docker,
    id: &str,
    container: &ContainerInspectResponse,
) -> Result<()> {
    let program = container.path.clone().unwrap_or_default();
    let config = container.config.clone().unwrap_or_default();
    let key = (container.image.clone().unwrap_or_default(), program.clone());
    if task.host.known_programs.lock().contains(&key) {
        return Ok(());
    }
    let path = config.env.iter().flatten().find_map(|variable| variable.strip_prefix("PATH="));
    let directories = if program.contains('/') { "" } else { path.unwrap_or(DEFAULT_PATH) };
    let start = Path::new("/").join(config.working_dir.unwrap_or_default());
    // Programs are usually in the last few directories.
    for directory in directories.rsplit(':') {
        let candidate = start.join(directory).join(&program).to_string_lossy().into_owned();
        if containers::has_file(docker, id, candidate).await? {
            let mut known = task.host.known_programs.lock();
            if known.len() == KNOWN_PROGRAMS {
                known.clear();
            }
            known.insert(key);
            return Ok(());
        }
    }
    bail!("`{program}` was not found in the container");
}

/// Converts an image's own health check.
fn healthcheck(config: HealthConfig) -> Option<Healthcheck> {
    let duration = |nanos: Option<i64>| Some(Duration::from_nanos(nanos?.try_into().ok()?));
    let timing = CheckTiming {
        interval: duration(config.interval),
        timeout: duration(config.timeout),
        retries: config.retries.and_then(|it| it.try_into().ok()),
        start_period: duration(config.start_period),
        start_interval: duration(config.start_interval),
    };
    Some(timing.applied_to(Healthcheck::new(Healthcheck::command_of(&config.test?).ok()??)))
}
