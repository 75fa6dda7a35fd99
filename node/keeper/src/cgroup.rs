//! Enforcing a process's resource limits, with cgroups v1 or v2.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use mesh_core::{ids::TaskId, model::Limits};
use procfs::{ProcessCGroups, process::Process};

const ROOT: &str = "/sys/fs/cgroup";
const CPU_PERIOD_MICROS: u64 = 100_000;

#[derive(Debug, PartialEq)]
struct Setting {
    controller: &'static str,
    file: &'static str,
    value: String,
}

fn settings(limits: &Limits, is_unified: bool) -> Vec<Setting> {
    let setting = |controller, [first, second]: [&'static str; 2], value| Setting {
        controller,
        file: if is_unified { second } else { first },
        value,
    };
    // The kernel takes no quota below a millisecond.
    let quota = limits.millicpus.map(|it| (it.saturating_mul(CPU_PERIOD_MICROS) / 1000).max(1000));
    let all = [
        limits.memory.map(|bytes| {
            setting("memory", ["memory.limit_in_bytes", "memory.max"], bytes.to_string())
        }),
        quota.map(|micros| setting("cpu", ["cpu.cfs_quota_us", "cpu.max"], micros.to_string())),
        limits.pids.map(|count| setting("pids", ["pids.max"; 2], count.to_string())),
    ];
    all.into_iter().flatten().collect()
}

/// Where the tasks' cgroups go for `controller`, given this process's own.
fn parent(
    own: &ProcessCGroups,
    controller: &str,
    is_unified: bool,
    is_root: bool,
) -> Option<PathBuf> {
    let mut entries = own.0.iter().map(|it| (&it.controllers, it.pathname.trim_start_matches('/')));
    if !is_unified {
        let (_, path) = entries.find(|(names, _)| names.iter().any(|name| name == controller))?;
        return Some([ROOT, controller, path].iter().collect());
    }
    // A cgroup with processes cannot delegate controllers, so tasks go beside the daemon's.
    let (_, path) = entries.find(|(names, _)| names.is_empty())?;
    let beside = Path::new(path).parent().filter(|_| !is_root).unwrap_or(Path::new(""));
    Some(Path::new(ROOT).join(beside))
}

/// Fresh cgroups for one run of `task`; none if it has no limits.
pub fn create(task: TaskId, limits: &Limits) -> Result<Vec<PathBuf>> {
    if *limits == Limits::default() {
        return Ok(Vec::new());
    }
    let is_unified = Path::new(ROOT).join("cgroup.controllers").exists();
    let (own, is_root) = (Process::myself()?.cgroups()?, nix::unistd::geteuid().is_root());
    let write = |path: PathBuf, value: &str| {
        fs::write(&path, value).with_context(|| format!("cannot write {}", path.display()))
    };
    let mut cgroups = Vec::new();
    for Setting { controller, file, value } in settings(limits, is_unified) {
        let parent = parent(&own, controller, is_unified, is_root)
            .with_context(|| format!("this host has no {controller} controller"))?;
        let cgroup = parent.join(format!("meshnode-{task}"));
        if is_unified {
            write(parent.join("cgroup.subtree_control"), &format!("+{controller}"))?;
        }
        if !cgroups.contains(&cgroup) {
            // Recreate it, so that its OOM kill count covers only this run.
            let _ = fs::remove_dir(&cgroup);
            match fs::create_dir(&cgroup) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                made => made.with_context(|| format!("cannot create {}", cgroup.display()))?,
            }
            cgroups.push(cgroup.clone());
        }
        write(cgroup.join(file), &value).inspect_err(|_| remove(&cgroups))?;
    }
    Ok(cgroups)
}

pub fn ran_out_of_memory(cgroups: &[PathBuf]) -> bool {
    let files = cgroups
        .iter()
        .flat_map(|it| ["memory.events", "memory.oom_control"].map(|file| it.join(file)));
    let counts_a_kill =
        |line: &str| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0");
    files
        .filter_map(|file| fs::read_to_string(file).ok())
        .any(|text| text.lines().any(counts_a_kill))
}

pub fn remove(cgroups: &[PathBuf]) {
    cgroups.iter().for_each(|cgroup| _ = fs::remove_dir(cgroup));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_version_gets_its_own_files_in_a_place_that_may_hand_on_controllers() {
        let limits = Limits { millicpus: Some(500), memory: Some(64), pids: None };
        let written = |is_unified| {
            settings(&limits, is_unified)
                .into_iter()
                .map(|it| format!("{}={}", it.file, it.value))
                .collect::<Vec<_>>()
        };
        assert_eq!(written(false), ["memory.limit_in_bytes=64", "cpu.cfs_quota_us=50000"]);
        assert_eq!(written(true), ["memory.max=64", "cpu.max=50000"]);

        let own = "2:cpu,cpuacct:/a\n0::/user.slice/app.slice/meshnode.service\n";
        let own = &procfs::FromRead::from_read(own.as_bytes()).unwrap();
        assert_eq!(parent(own, "cpu", false, true).unwrap(), Path::new("/sys/fs/cgroup/cpu/a"));
        assert_eq!(parent(own, "pids", false, true), None);
        assert_eq!(parent(own, "cpu", true, true).unwrap(), Path::new("/sys/fs/cgroup"));
        assert_eq!(
            parent(own, "cpu", true, false).unwrap(),
            Path::new("/sys/fs/cgroup/user.slice/app.slice")
        );
    }
}
