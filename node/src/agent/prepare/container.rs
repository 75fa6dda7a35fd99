//! Preparing a container: its image, its files, its networks, and the container itself.

use std::path::Component;
use std::{
    collections::BTreeMap,
    fs,
    fs::Permissions,
    os::unix::fs::{PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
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
use mesh_keeper::engine::{
    Engine, containers, explain,
    flaws::{self, Flaw, has_security_option},
    found,
    request::Request,
};
use mesh_os::data_dir::create_private;
use mesh_wire::keeper::{EngineAddress, HookCommand, Launch, Workload};
use tokio::sync::watch;

use super::{DEFAULT_PATH, Preparation, Prepared, home};

const ENGINE_INFO_TTL: Duration = Duration::from_secs(60);
const KNOWN_PROGRAMS: usize = 1024;
/// An older engine would mount the whole volume, without a word.
const SUBPATH_API: usize = 45;

impl Preparation {
    pub(super) async fn container(
        self: &Arc<Self>,
        container: &Container,
        progress: &watch::Sender<String>,
    ) -> Result<Prepared> {
        let (host, assignment, template) =
            (&self.host, &self.assignment, &self.assignment.template);
        let EngineInfo { address, logs_to_json_files, uses_selinux, flaws } =
            &host.engine_info().await?;
        let has_files = !template.files.is_empty()
            || template.mounts.iter().any(|it| matches!(it.source, MountSource::Copy(_)));
        // The node is on that network only if the engine started after it.
        let is_on_overlay = template.is_networked() && self.node.profile.underlay.is_some();
        if let Some(flaw) = flaws.iter().find(|it| is_on_overlay || has_files && it.hides_files()) {
            let or_else = if is_on_overlay { "; or restart meshnode, to do without" } else { "" };
            bail!("{flaw}; {}{or_else}", flaw.remedy());
        }
        let docker = &Engine::at(address).connect().await.map_err(explain)?;
        let image = self.image(docker, &container.image, progress).await?;
        let shared_network = match template.sidecar().filter(|it| it.shares_network) {
            Some(sidecar) => Some(self.shared_network(docker, sidecar, progress).await?),
            None => None,
        };
        let this = self.clone();
        let written = tokio::task::spawn_blocking(move || this.write_container_files()).await??;

        let hostname = container.hostname.as_ref().map(|it| self.facts().expand(it).into_owned());
        let (config, existing) = (
            image.config.unwrap_or_default(),
            self.stopped_container(docker, shared_network.clone()).await?,
        );
        let exposed = config.exposed_ports.unwrap_or_default();
        let mut wiring =
            self.wire(docker, container, hostname.as_ref(), &exposed, existing.as_ref()).await?;
        if let Some(mode) = shared_network {
            wiring.request["HostConfig"]["NetworkMode"] = mode.into();
        }
        let request = Request {
            assignment,
            container,
            node: &self.node,
            image_id: image.id.as_deref().unwrap_or_default(),
            hostname,
            environment: self.environment(),
            written,
            image_volumes: config.volumes.unwrap_or_default(),
            networking: wiring.request,
            caps_engine_log: *logs_to_json_files,
            relabels: *uses_selinux,
            attached: assignment.is_one_off.then_some(self.has_terminal),
        };
        let created = match existing {
            Some(existing) => existing,
            None => self.create(docker, request).await?,
        };
        let id = created.id.clone().unwrap_or_default();
        if let Some(bridges) = wiring.bridges {
            bridges.connect_rest(docker, &id, &created).await?;
        }
        // Only where its predecessor would be stopped for it. Otherwise starting tells as much.
        if assignment.intent == Intent::Prepare {
            self.find_program(docker, &id, &created).await?;
        }

        let images_check = container.image_check.as_ref().zip(config.healthcheck);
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
                healthcheck: template.healthcheck.clone().or_else(|| {
                    images_check
                        .and_then(|(timing, check)| Some(timing.applied_to(healthcheck(check)?)))
                }),
                endpoint: wiring.endpoint,
            },
            locks: wiring.locks,
        })
    }

    /// A restart in place finds its container there, with what it wrote before.
    async fn stopped_container(
        &self,
        docker: &Docker,
        shared_network: Option<String>,
    ) -> Result<Option<ContainerInspectResponse>> {
        let name = containers::name(&self.assignment);
        match found(docker.inspect_container(&name, None).await)? {
            // No keeper is watching it.
            Some(running) if running.state.as_ref().is_some_and(|it| it.running == Some(true)) => {
                containers::remove(docker, &name).await.map(|()| None)
            }
            // The container whose network it was in has been made anew.
            Some(stopped)
                if shared_network.is_some()
                    && shared_network
                        != stopped.host_config.as_ref().and_then(|it| it.network_mode.clone()) =>
            {
                containers::remove(docker, &name).await.map(|()| None)
            }
            stopped => Ok(stopped),
        }
    }

    async fn create(
        &self,
        docker: &Docker,
        request: Request<'_>,
    ) -> Result<ContainerInspectResponse> {
        let name = containers::name(&self.assignment);
        for mount in &self.assignment.template.mounts {
            let MountSource::Volume(volume) = &mount.source else { continue };
            if volume.subpath.is_some() && docker.client_version().minor_version < SUBPATH_API {
                bail!("a volume's `subpath` needs Docker Engine 26 or later");
            }
            // The engine would make an empty one.
            let name = volume.name_at(self.assignment.slot, &self.node);
            if volume.external && found(docker.inspect_volume(&name).await)?.is_none() {
                bail!("the external volume {name} does not exist on this node");
            }
        }
        let options = CreateContainerOptions {
            name: Some(name.clone()),
            platform: request.container.image.platform.clone().unwrap_or_default(),
        };
        let created =
            docker.create_container(Some(options), request.body()?).await.map_err(explain)?;
        for warning in created.warnings {
            tracing::warn!("the engine warns of {name}: {warning}");
            let _ = mesh_log::note(
                &self.host.data.task(self.assignment.task),
                &format!("the engine warns: {warning}"),
            );
        }
        docker.inspect_container(&name, None).await.map_err(explain)
    }

    /// Writes its files where only the daemon's user can reach them, and the engine mounts them from.
    fn write_container_files(&self) -> Result<BTreeMap<String, PathBuf>> {
        self.check_bind_sources()?;
        let template = &self.assignment.template;
        let home = home(&self.host.data.task(self.assignment.task));
        create_private(&home).with_context(|| format!("cannot create {}", home.display()))?;
        let copies = template.mounts.iter().filter_map(|mount| match &mount.source {
            MountSource::Copy(files) => Some((&mount.target, files)),
            _ => None,
        });
        let targets = template
            .files
            .iter()
            .map(|file| &file.target)
            .chain(copies.clone().map(|(target, _)| target));
        let places: BTreeMap<_, _> = targets
            .zip(1..)
            .map(|(target, number)| (target.clone(), home.join(u32::to_string(&number))))
            .collect();
        self.once(|| {
            for file in &template.files {
                self.write_file(&places[&file.target], file, file.mode)?;
                chown(&places[&file.target], file.uid, file.gid).with_context(|| {
                    format!(
                        "the `uid` or `gid` of {} takes a meshnode that runs as root",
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
                self.write_file(&path, file, file.mode)?;
                // A daemon that is not root may keep it for itself.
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
                    // With `..` it would be a path of the host's.
                    inner
                        .components()
                        .all(|it| matches!(it, Component::Normal(_)))
                        .then(|| places[outer].join(inner))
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

    /// Looks as the runtime will.
    async fn find_program(
        &self,
        docker: &Docker,
        id: &str,
        container: &ContainerInspectResponse,
    ) -> Result<()> {
        let (program, config) = (
            container.path.clone().unwrap_or_default(),
            container.config.clone().unwrap_or_default(),
        );
        let key = (container.image.clone().unwrap_or_default(), program.clone());
        if self.host.known_programs.lock().contains(&key) {
            return Ok(());
        }
        let path = config.env.iter().flatten().find_map(|variable| variable.strip_prefix("PATH="));
        let directories = if program.contains('/') { "" } else { path.unwrap_or(DEFAULT_PATH) };
        let start = Path::new("/").join(config.working_dir.unwrap_or_default());
        // Programs are mostly in the last few.
        for directory in directories.rsplit(':') {
            let candidate = start.join(directory).join(&program).to_string_lossy().into_owned();
            if containers::has_file(docker, id, candidate).await? {
                let mut known = self.host.known_programs.lock();
                if known.len() == KNOWN_PROGRAMS {
                    known.clear();
                }
                known.insert(key);
                return Ok(());
            }
        }
        bail!("`{program}` was not found in its container");
    }
}

/// What the engine is slow to say of itself.
#[derive(Clone)]
pub struct EngineInfo {
    address: EngineAddress,
    logs_to_json_files: bool,
    pub uses_selinux: bool,
    flaws: Vec<Flaw>,
}

impl super::Host {
    /// Once for a wave of tasks, and anew for the next, as the engine may have been upgraded.
    pub(super) async fn engine_info(&self) -> Result<EngineInfo> {
        let mut held = self.engine_info.lock().await;
        if let Some((known, _)) = held.as_ref().filter(|(_, at)| at.elapsed() < ENGINE_INFO_TTL) {
            return Ok(known.clone());
        }
        let docker = self.engine.connect().await.map_err(explain)?;
        let (info, version) = tokio::try_join!(docker.info(), docker.version()).map_err(explain)?;
        let info = EngineInfo {
            address: self.engine.as_agreed_by(&docker),
            logs_to_json_files: info.logging_driver.as_deref() == Some("json-file"),
            uses_selinux: has_security_option(&info, "selinux"),
            flaws: flaws::among(&self.engine, &info, &version, self.data.path()),
        };
        Ok(held.insert((info, Instant::now())).0.clone())
    }
}

/// An image's own check.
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
