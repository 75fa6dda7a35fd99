//! Preparing a process.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, lchown, symlink},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use mesh_core::{
    agent::Findings,
    codec::{Feature, Since},
    model::{File, LifecycleHook, MountSource, Template},
    routes::relay_address,
};
use mesh_keeper::cgroup;
use mesh_os::data_dir::create_private;
use mesh_wire::keeper::{Account, HookCommand, Launch, Program, Workload};
use nix::{
    sys::signal::Signal,
    unistd::{User, geteuid},
};

use super::{DEFAULT_PATH, Preparation, Prepared, account::look_up, home, ports, recipe};

pub fn prepare(task: &Preparation) -> Result<Prepared> {
    let template = &task.assignment.template;
    let (user, account) = match &template.user {
        Some(spec) => look_up(spec)?,
        None => (task.host.user.clone(), None),
    };
    task.check_bind_sources()?;
    let home = make_home(task, account.as_ref())?;
    task.once(|| populate_home(task, &home, account.as_ref()))?;
    // A replica whose volume has been deleted is cloned again.
    for volume in template.local_volumes().filter(|_| template.recipe.is_some()) {
        let name = volume.name_at(task.assignment.slot, &task.node);
        make_owned(&task.host.data.volumes().join(name), account.as_ref())?;
    }
    let directory = template.working_dir.as_ref().map_or(home.clone(), PathBuf::from);
    if !directory.is_dir() {
        bail!("working_dir {} is not a directory on this node", directory.display());
    }
    let stop_signal = template.stop.signal.clone().unwrap_or("SIGTERM".into());
    stop_signal
        .parse::<Signal>()
        .with_context(|| format!("{stop_signal} cannot be sent to a process"))?;
    // Each port that the file does not fix gets a free one, so any number of tasks fit on a node.
    let ports = ports::choose(task, ports::fixed(task), template.networking.targets())?;
    let mut program = Program {
        argv: recipe::wrapper(template).into_iter().chain(template.argv().cloned()).collect(),
        environment: process_environment(task, user.as_ref(), &home, &ports.numbers),
        directory,
        account,
        cgroups: Vec::new(),
        open_files: template.open_files,
        read_only: Since(read_only_files(task, &home)),
        is_offline: Since(false),
    };
    find_executable(&program)?;
    program.cgroups = cgroup::create(task.assignment.task, &template.limits).context(
        "resource limits need cgroups that meshnode can write to: run meshnode as root, as a unit \
         of `systemctl --user`, or in a unit with Delegate=yes and DelegateSubgroup=",
    )?;
    let hooks = |hooks: &[LifecycleHook]| {
        let commands = hooks.iter().map(|hook| hook_command(hook, template, &program));
        commands.collect::<Result<_>>().map(Since)
    };
    let launch = Launch {
        post_start: hooks(&template.post_start).context("the post_start hook cannot run")?,
        pre_stop: hooks(&template.pre_stop).context("the pre_stop hook cannot run")?,
        workload: Workload::Process(program),
        stop_signal,
        grace: template.stop.grace,
    };
    let endpoint = template.may_listen().then(|| ports::endpoint_on_host(task, ports.numbers));
    Ok(Prepared {
        launch,
        findings: Findings { healthcheck: template.healthcheck.clone(), endpoint },
        locks: ports.locks,
    })
}

/// Root can write to any file, and a file's owner can replace it. Either write would be lost with
/// the task. Configs and secrets are left out, as nothing expects to write to those.
fn read_only_files(task: &Preparation, home: &Path) -> Vec<PathBuf> {
    // While a node can go back to an older version, that must be able to read its keepers' state.
    let is_possible = geteuid().is_root() && task.host.replica.catalog().has(Feature::VolumeSafety);
    let files = task.assignment.template.files.iter();
    let mounted = files.filter(|it| is_possible && !it.writable && it.mode & 0o200 != 0);
    mounted.map(|it| home.join(&it.target)).collect()
}

/// `NAME_HOST` and `NAME_PORT` for each service that it is bound to.
fn relay_variables(task: &Preparation) -> Vec<(String, String)> {
    let catalog = task.host.replica.catalog();
    let providers =
        catalog.providers_of(task.assignment.service).filter(|(it, _)| it.target().may_listen());
    let variables = providers.flat_map(|(provider, _)| {
        let name = provider.name.name.to_uppercase().replace(['-', '.'], "_");
        let address = relay_address(task.host.me, &provider.name);
        [
            (format!("{name}_HOST"), address.ip().to_string()),
            (format!("{name}_PORT"), address.port().to_string()),
        ]
    });
    variables.collect()
}

/// Of the daemon's own environment, only `PATH` gets through.
fn process_environment(
    task: &Preparation,
    user: Option<&User>,
    home: &Path,
    ports: &BTreeMap<u16, u16>,
) -> BTreeMap<String, String> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let main_port = task.assignment.template.networking.targets().next();
    let defaults = [
        ("PATH", Some(std::env::var("PATH").unwrap_or_else(|_| DEFAULT_PATH.into()))),
        ("HOME", Some(text(user.map_or(home, |user| &user.dir)))),
        ("USER", user.map(|user| user.name.clone())),
        ("PORT", main_port.map(|it| ports[&it].to_string())),
    ];
    let defaults = defaults.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?)));
    let replication = recipe::port_variable(&task.assignment.template, |it| ports[&it]);
    let ports = ports.iter().map(|(target, port)| (format!("PORT_{target}"), port.to_string()));
    defaults
        .chain(ports)
        .chain(replication)
        .chain(relay_variables(task))
        .chain(task.environment())
        .chain([("MESH_TASK_DIR".into(), text(home))])
        .collect()
}

fn make_home(task: &Preparation, account: Option<&Account>) -> Result<PathBuf> {
    let data = &task.host.data;
    let task_dir = data.task(task.assignment.task);
    let home = home(&task_dir);
    make_owned(&task_dir, None)?;
    make_owned(&home, account)?;
    if account.is_some() {
        // Another user must be able to traverse these directories, but not to list them.
        for directory in [data.path(), &data.tasks(), &data.volumes(), &task_dir] {
            let mode = fs::metadata(directory)?.permissions().mode();
            fs::set_permissions(directory, Permissions::from_mode(mode | 0o011))?;
        }
    }
    Ok(home)
}

/// Gives the task's home its files, and links to its mounts.
fn populate_home(task: &Preparation, home: &Path, account: Option<&Account>) -> Result<()> {
    let make_room =
        |path: &Path| path.parent().map_or(Ok(()), |parent| make_owned(parent, account));
    let write = |directory: &Path, file: &File| {
        let path = directory.join(&file.target);
        let executable = if file.mode & 0o111 == 0 { 0 } else { 0o100 };
        make_room(&path)?;
        task.write_file(&path, file, executable | if file.writable { 0o600 } else { 0o400 })?;
        set_owner(&path, account)
    };
    let template = &task.assignment.template;
    template.files.iter().try_for_each(|file| write(home, file))?;
    for mount in &template.mounts {
        let target = home.join(&mount.target);
        let source = match &mount.source {
            MountSource::Copy(files) => {
                files.iter().try_for_each(|file| write(&target, file))?;
                continue;
            }
            MountSource::Bind { path, .. } if *path == mount.target => continue,
            MountSource::Bind { path, .. } => path.into(),
            MountSource::Volume(volume) => {
                let name = volume.name_at(task.assignment.slot, &task.node);
                let path = task.host.data.volumes().join(name);
                make_volume(&path, account).map(|()| path)?
            }
        };
        make_room(&target)?;
        let _ = fs::remove_file(&target);
        symlink(source, target).with_context(|| format!("cannot link {}", mount.target))?;
    }
    Ok(())
}

/// Does not check that the hook's program exists, because the task may create it.
fn hook_command(hook: &LifecycleHook, template: &Template, task: &Program) -> Result<HookCommand> {
    let mut program = Program { argv: hook.command.clone(), ..task.clone() };
    program.directory.extend(&hook.working_dir);
    if let Some(user_spec) = &hook.user {
        let user;
        (user, program.account) = look_up(user_spec)?;
        let own = user
            .into_iter()
            .flat_map(|it| [("HOME", it.dir.to_string_lossy().into_owned()), ("USER", it.name)]);
        let own = own.filter(|(name, _)| !template.environment.contains_key(*name));
        program.environment.extend(own.map(|(name, value)| (name.into(), value)));
    }
    program.environment.extend(hook.environment.clone());
    Ok(HookCommand::Process(program))
}

/// Creates the missing parts of `directory`, owned by `account`. Existing ones keep their owner.
fn make_owned(directory: &Path, account: Option<&Account>) -> Result<()> {
    let missing: Vec<_> = directory.ancestors().take_while(|it| !it.exists()).collect();
    create_private(directory).with_context(|| format!("cannot create {}", directory.display()))?;
    missing.iter().try_for_each(|path| set_owner(path, account))
}

/// An empty volume passes to the task's user, so that a wrong `user` can be corrected.
fn make_volume(directory: &Path, account: Option<&Account>) -> Result<()> {
    make_owned(directory, account)?;
    let is_empty = fs::read_dir(directory).is_ok_and(|mut entries| entries.next().is_none());
    set_owner(directory, account.filter(|_| is_empty))
}

fn set_owner(path: &Path, account: Option<&Account>) -> Result<()> {
    let Some(account) = account else { return Ok(()) };
    lchown(path, Some(account.uid), Some(account.gid))
        .with_context(|| format!("cannot change the owner of {}", path.display()))
}

/// Searches as `execvp` will.
fn find_executable(launch: &Program) -> Result<()> {
    let program = launch.argv.first().context("the task has no command")?;
    let is_executable = |path: PathBuf| {
        fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    if program.contains('/') {
        let path = launch.directory.join(program);
        let problem = if path.exists() { "is not executable" } else { "was not found" };
        let hint = if program.starts_with('/') {
            ""
        } else {
            "; a relative path starts from `working_dir`"
        };
        return if is_executable(path) { Ok(()) } else { bail!("`{program}` {problem}{hint}") };
    }
    let mut search = launch.environment.get("PATH").map_or(DEFAULT_PATH, String::as_str).split(':');
    if !search.any(|directory| is_executable(launch.directory.join(directory).join(program))) {
        bail!("`{program}` was not found in PATH");
    }
    Ok(())
}
