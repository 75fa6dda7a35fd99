//! The processes below a keeper.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    io::PipeWriter,
    time::Duration,
};

use anyhow::{Result, bail};
use mesh_core::model::Exit;
use mesh_wire::keeper::Program;
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use procfs::process::{Process, Stat};
use rustix::{
    io::Errno,
    process::{WaitOptions, wait},
};

use crate::{event::Event, spawn};

/// One run of a process task: its main process, its hooks, and all their descendants.
pub struct ProcessTree {
    main: Pid,
    /// How the main process ended.
    pub exit: Option<Exit>,
    /// The running hook. It has not been reaped, so its PID cannot have been reused.
    hook: Option<Pid>,
    is_start_reported: bool,
    asked: BTreeSet<Pid>,
}

impl ProcessTree {
    pub fn start(program: &Program, pipes: [PipeWriter; 2]) -> Result<Self> {
        let main = spawn(program, pipes)?;
        Ok(Self { main, exit: None, hook: None, is_start_reported: false, asked: BTreeSet::new() })
    }

    pub fn start_hook(&mut self, program: &Program, pipes: [PipeWriter; 2]) -> Result<()> {
        self.hook = Some(spawn(program, pipes)?);
        Ok(())
    }

    pub fn end_hook(&mut self) {
        self.hook.take().into_iter().for_each(|pid| _ = killpg(pid, Signal::SIGKILL));
    }

    /// The run has ended once the last of the tree is gone.
    pub fn next_event(&mut self) -> Option<Event> {
        if !std::mem::replace(&mut self.is_start_reported, true) {
            return Some(Event::Started { pid: self.main.as_raw() as u32 });
        }
        loop {
            let (pid, status) = match wait(WaitOptions::NOHANG) {
                Ok(reaped) => reaped?,
                Err(Errno::INTR) => continue,
                Err(_) => return Some(Event::Ended(self.exit.unwrap_or(Exit::Unknown))),
            };
            let pid = Pid::from_raw(pid.as_raw_pid());
            let exit = status.exit_status().map(Exit::Code);
            let exit =
                exit.or(status.terminating_signal().map(Exit::Signal)).unwrap_or(Exit::Unknown);
            if pid == self.main {
                self.exit.get_or_insert(exit);
            } else if self.hook.take_if(|hook| *hook == pid).is_some() && self.exit.is_none() {
                return Some(Event::hook_exited(exit));
            }
        }
    }

    /// Signals only the main process, so that it can shut its workers down. Any that it leaves
    /// behind are signalled afterwards. No process is signalled twice.
    pub fn ask_to_stop(&mut self, signal: &str) {
        let signal = signal.parse().unwrap_or(Signal::SIGTERM);
        let due = if self.exit.is_none() { vec![self.main] } else { descendants() };
        due.into_iter().filter(|pid| self.asked.insert(*pid)).for_each(|pid| _ = kill(pid, signal));
    }

    /// A child's PID cannot be reused before it is reaped, so this never hits another process. The
    /// grandchildren are then reparented to the keeper, for the next call.
    pub fn kill(&self) {
        children(Pid::this()).into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
    }
}

fn spawn(program: &Program, [stdout, stderr]: [PipeWriter; 2]) -> Result<Pid> {
    let mut command = spawn::command(program, &program.argv, false);
    match command.stdout(stdout).stderr(stderr).spawn() {
        Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
        Err(_) if !program.directory.is_dir() => {
            bail!("working_dir {} is not a directory", program.directory.display())
        }
        Err(error) => bail!("`{}`: {error}", command.get_program().display()),
    }
}

/// Every process below this one. The keeper is a subreaper, so a double fork does not escape.
fn descendants() -> Vec<Pid> {
    descendants_of(Pid::this())
}

/// The CPU time and resident bytes of `root` and its descendants. The time includes the children
/// that they have reaped.
pub fn usage(root: u32) -> Option<(Duration, u64)> {
    let stat = |pid: Pid| Process::new(pid.as_raw()).and_then(|it| it.stat()).ok();
    let root = Pid::from_raw(root.try_into().ok()?);
    let all = [stat(root)?].into_iter().chain(descendants_of(root).into_iter().filter_map(stat));
    Some(total(all.map(|it| ticks_and_pages(&it))))
}

/// [`usage`] for each of `roots`. This reads every process once, which is cheaper for many.
pub fn usages(roots: &BTreeSet<u32>) -> BTreeMap<u32, (Duration, u64)> {
    let (mut own, mut children) = (BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
    for stat in all_processes().filter_map(|it| it.stat().ok()) {
        own.insert(stat.pid as u32, ticks_and_pages(&stat));
        children.entry(stat.ppid as u32).or_default().push(stat.pid as u32);
    }
    let of_tree = |root: &u32| {
        let mut unvisited = vec![*root];
        let tree = std::iter::from_fn(|| {
            let pid = unvisited.pop()?;
            unvisited.extend(children.remove(&pid).unwrap_or_default());
            own.get(&pid).copied()
        });
        (*root, total(tree))
    };
    roots.iter().filter(|it| own.contains_key(it)).map(of_tree).collect()
}

fn ticks_and_pages(it: &Stat) -> (u64, u64) {
    (it.utime + it.stime + (it.cutime + it.cstime).unsigned_abs(), it.rss)
}

fn total(processes: impl Iterator<Item = (u64, u64)>) -> (Duration, u64) {
    let (ticks, pages) = processes.fold((0, 0), |sum, it| (sum.0 + it.0, sum.1 + it.1));
    (Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()), pages * procfs::page_size())
}

fn descendants_of(root: Pid) -> Vec<Pid> {
    let mut tree = children(root);
    let mut visited = 0;
    while let Some(&parent) = tree.get(visited) {
        tree.extend(children(parent));
        visited += 1;
    }
    tree
}

fn children(parent: Pid) -> Vec<Pid> {
    if fs::metadata("/proc/thread-self/children").is_err() {
        // This kernel keeps no such lists, so every process must be asked for its parent.
        let is_child = |it: &Process| it.stat().is_ok_and(|stat| stat.ppid == parent.as_raw());
        return all_processes().filter(is_child).map(|it| Pid::from_raw(it.pid)).collect();
    }
    let threads = Process::new(parent.as_raw()).and_then(|it| it.tasks());
    let lists = threads.into_iter().flatten().flatten().flat_map(|thread| thread.children());
    lists.flatten().map(|pid| Pid::from_raw(pid as i32)).collect()
}

pub fn all_processes() -> impl Iterator<Item = Process> {
    procfs::process::all_processes().into_iter().flatten().flatten()
}
