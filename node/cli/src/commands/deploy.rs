//! `check` and `deploy`.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use mesh_api::{
    Changed, Deploy, Failure, FailureKind,
    client::{Client, Method},
};
use mesh_compose::{Project, Resolved};
use mesh_core::{
    catalog::{Effect, Submission, check::check_change_size, refuse_older_nodes},
    codec::{self, Feature},
    model::{Difference, Order, ServiceSpec},
    text,
};

use super::{
    ingress,
    services::{describe_removal, removal_watches},
};
use crate::{
    exit::{Exit, failure_kind},
    flags, images, output,
    output::say,
    wait::{WaitOptions, Waiter, Watch},
};

#[derive(Clone, clap::Args)]
pub struct Files {
    /// Compose files; later ones override earlier ones
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The project's name [default: the same as Docker Compose's]
    #[arg(short, long, alias = "project-name")]
    project: Option<String>,
    /// A profile to enable, instead of COMPOSE_PROFILES
    #[arg(long, value_name = "NAME")]
    profile: Vec<String>,
    /// Build each service that has a `build`, even if it has an `image`
    #[arg(long)]
    build: bool,
}

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(Default, clap::Args)]
pub struct Flags {
    /// Show what would change, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// In a dry run, show environment values and commands too, except values that look like secrets
    #[arg(long, requires = "dry_run")]
    show_env: bool,
    /// Remove the project's services that are no longer in the files
    #[arg(long)]
    prune: bool,
    /// If one service fails, roll back the whole release
    #[arg(long)]
    atomic: bool,
    /// Create new volumes even if a node that might already have them is unreachable
    #[arg(long)]
    create_volumes: bool,
    /// Remove a new project and its data this long after its last deploy, such as 3d, or `never`
    #[arg(long, value_name = "T", value_parser = flags::lifetime)]
    expires: Option<u32>,
    /// A note for the release's history
    #[arg(short, long, value_name = "TEXT")]
    message: Option<String>,
}

impl Files {
    fn resolve(&self) -> Result<Resolved> {
        let variables = std::env::vars_os()
            .filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        let profiles =
            (!self.profile.is_empty()).then(|| ("COMPOSE_PROFILES".into(), self.profile.join(",")));
        let options = mesh_compose::Options {
            project: self.project.clone(),
            environment: variables.chain(profiles).collect(),
        };
        Ok(mesh_compose::resolve(&self.files, &options)?.building(self.build))
    }

    pub fn overridden_by(&self, file: PathBuf) -> Self {
        Self { files: [&self.files[..], &[file]].concat(), ..self.clone() }
    }

    /// Reads a project that will not be run, so its secrets and registry logins may be missing.
    pub fn read(&self) -> Result<Project> {
        let project = self.resolve()?.read()?;
        project.warnings.iter().for_each(output::warn);
        Ok(project)
    }

    pub fn load(&self) -> Result<Project> {
        let mut project = self.resolve()?.load()?;
        project.warnings.iter().for_each(output::warn);
        let mut logins = BTreeMap::new();
        for spec in &mut project.services {
            let Some(registry) = spec.template.container().map(|it| it.image.registry().to_owned())
            else {
                continue;
            };
            let login =
                logins.entry(registry.clone()).or_insert_with(|| mesh_os::login::own(&registry));
            spec.logins.extend(login.clone().map(|login| (registry, login)));
        }
        Ok(project)
    }
}

/// The JSON is printed even for a project that meshnode cannot run, because it helps to see why.
pub async fn check(files: &Files) -> Result<()> {
    let resolved = files.resolve()?;
    output::show(&resolved.json(), |_| {});
    let project = resolved.read()?;
    crate::modules::check_choices(&project).await?;
    project.warnings.iter().for_each(output::warn);
    for error in &project.unreadable {
        output::warn(format_args!("{error}; `deploy` will fail without it"));
    }
    ingress::show_rules(&project.services);
    if !output::wants_json() {
        let names = project.services.iter().map(|spec| &spec.name.name);
        say(format_args!("project {} is valid: {}", project.name, text::list(names)));
    }
    Ok(())
}

pub async fn deploy(client: &Client, options: Options) -> Result<Exit> {
    let project = options.files.load()?;
    submit(client, project, options.flags, Waiter::new(&options.wait)?).await
}

pub async fn submit(
    client: &Client,
    mut project: Project,
    Flags { dry_run, show_env, prune, atomic, create_volumes, expires, message }: Flags,
    mut waiter: Waiter,
) -> Result<Exit> {
    match waiter.until_interrupted(images::provide(client, &mut project, dry_run)).await {
        Ok(provided) => provided?,
        Err(exit) => {
            output::note("stopped before the images were ready; nothing was changed");
            return Ok(exit);
        }
    }
    let request = Deploy {
        services: project.services,
        prune: prune.then_some(project.name.clone()),
        dry_run,
        atomic,
        create_volumes,
        message: message.unwrap_or_default(),
        show_env,
        expires_in_seconds: expires,
    };
    if expires.is_some() {
        client.require(Feature::Previews).await?;
    }
    check_change_size(codec::size_of(&request.services)).map_err(Failure::from)?;
    let submitting = async {
        for file in project.modules.into_values() {
            let stored = client.send(Method::POST, "modules", file.bytes).await;
            stored.with_context(|| format!("cannot use the policy {}", file.path.display()))?;
        }
        let posted = post_once_removed(client, &request).await;
        // A node of the previous version reports only an unknown key. Say what to upgrade.
        if posted.as_ref().is_err_and(|error| !error.is::<Failure>())
            && let Ok(nodes) = client.nodes().await
        {
            let nodes = nodes.iter().map(|node| (&*node.name, node.format));
            refuse_older_nodes(codec::format_of(&request.services), nodes)
                .map_err(Failure::from)?;
        }
        posted.map_err(|error| {
            let failure = error.downcast_ref::<Failure>().filter(|it| !it.keys.is_empty());
            let placed = failure.and_then(|it| project.source.error_at(&it.keys, &it.error));
            placed.map_or(error, Into::into)
        })
    };
    let mut changed = match waiter.until_interrupted(submitting).await {
        Ok(changed) => changed?,
        Err(exit) => {
            output::note("stopped before the deploy was confirmed; it is safe to run again");
            return Ok(exit);
        }
    };
    if !show_env {
        // A node that runs version 0.2 always returns these values.
        changed.differences.iter_mut().for_each(Difference::hide_env);
    }
    output::show(&changed, |_| {});
    if let Some(number) = changed.release {
        say(format_args!("{}: release {number}", project.name));
    }
    for (submission, spec) in changed.services.iter().zip(&request.services) {
        say(describe(submission, spec, dry_run));
        for it in changed.differences.iter().filter(|it| it.service == spec.name.to_string()) {
            let [old, new] = [&it.old, &it.new].map(|it| it.as_deref().unwrap_or("(none)"));
            output::say_line(format_args!("  {}: {old} -> {new}", it.key));
        }
    }
    if !show_env && changed.differences.iter().any(Difference::is_of_env) {
        output::note("environment values and commands are hidden; add --show-env to see them");
    }
    describe_removal(&changed, dry_run);
    if dry_run {
        return Ok(Exit::Done);
    }
    let rollouts = changed.services.iter().map(Watch::rollout);
    waiter.wait(client, rollouts.chain(removal_watches(&changed))).await
}

/// If a service of the same name is being removed, waits for that, and then creates a new one.
async fn post_once_removed(client: &Client, request: &Deploy) -> Result<Changed> {
    let mut told = false;
    loop {
        match client.change("deploy", request).await {
            Err(error)
                if !request.dry_run && failure_kind(&error) == Some(FailureKind::Removing) =>
            {
                if !std::mem::replace(&mut told, true) {
                    say("waiting for a service of the same name to be removed");
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            result => return result,
        }
    }
}

fn describe(submission: &Submission, spec: &ServiceSpec, dry_run: bool) -> String {
    let Submission { name, effect, revision, changes, .. } = submission;
    let verb = |would, does| if dry_run { would } else { does };
    let update = &spec.settings.update;
    let pace = match update.parallelism {
        0 => "all at once".into(),
        slots => format!("{slots} at a time"),
    };
    let order = if spec.template.singleton { Order::StopFirst } else { update.order };
    let changes = text::list(changes);
    match effect {
        Effect::Create => {
            format!("{name}: {} with {changes}", verb("would be created", "creating"))
        }
        Effect::Update if spec.settings.schedule.is_some() => format!(
            "{name}: the next run {} revision {revision} (changed: {changes})",
            verb("would use", "will use")
        ),
        Effect::Update if submission.changes == ["ingress"] => format!(
            "{name}: {} its ingress rules, as revision {revision}",
            verb("would update", "updating")
        ),
        Effect::Update => format!(
            "{name}: {} to revision {revision}, {pace}, {order} (changed: {changes})",
            verb("would update", "updating")
        ),
        Effect::Retry => {
            format!("{name}: {} revision {revision} again", verb("would roll out", "rolling out"))
        }
        Effect::Reconfigure => {
            let updating = verb("would update", "updating");
            format!("{name}: {updating} without restarting tasks (changed: {changes})")
        }
        Effect::Nothing => format!("{name}: unchanged"),
    }
}
