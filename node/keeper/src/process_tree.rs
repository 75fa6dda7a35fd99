//! The processes below a keeper.

use std::{collections::BTreeSet, fs, io::PipeWriter, time::Duration};

use mesh_core::model::Exit;
use mesh_wire::keeper::Program;
use nix::{
    sys::signal::{Signal, kill, killpg},
    unistd::Pid,
};
use procfs::process::Process;
use rustix::{
    io::Errno,
    process::{WaitOptions, wait},
};

use crate::{event::Event, spawn};

/// One run of a process task: its main process, its hooks, and all that comes of them.
pub struct ProcessTree {
    main: Pid,
    /// The main process's.
    pub exit: Option<Exit>,
    /// The hook that is running. It has not been reaped, so the number is still its own.
    hook: Option<Pid>,
    is_start_reported: bool,
    asked: BTreeSet<Pid>,
}

impl ProcessTree {
    pub fn start(program: &Program, pipes: [PipeWriter; 2]) -> Result<Self, String> {
        let main = spawn(program, pipes)?;
        Ok(Self { main, exit: None, hook: None, is_start_reported: false, asked: BTreeSet::new() })
    }

    pub fn start_hook(&mut self, program: &Program, pipes: [PipeWriter; 2]) -> Result<(), String> {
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

    /// The main process is asked alone, so that it can wind its workers down. Those that it leaves
    /// behind are asked in their turn. None is asked twice.
    pub fn ask_to_stop(&mut self, signal: &str) {
        let signal = signal.parse().unwrap_or(Signal::SIGTERM);
        let due = if self.exit.is_none() { vec![self.main] } else { descendants() };
        due.into_iter().filter(|pid| self.asked.insert(*pid)).for_each(|pid| _ = kill(pid, signal));
    }

    /// A child's PID cannot be reused before it is reaped, so this never hits a bystander. Each
    /// one's own children then fall to the keeper, for the next call.
    pub fn kill(&self) {
        children(Pid::this()).into_iter().for_each(|pid| _ = kill(pid, Signal::SIGKILL));
    }
}

fn spawn(program: &Program, [stdout, stderr]: [PipeWriter; 2]) -> Result<Pid, String> {
    let mut command = spawn::command(program, &program.argv, false);
    match command.stdout(stdout).stderr(stderr).spawn() {
        Ok(child) => Ok(Pid::from_raw(child.id() as i32)),
        Err(_) if !program.directory.is_dir() => {
            Err(format!("its working_dir {} is no directory", program.directory.display()))
        }
        Err(error) => Err(format!("`{}`: {error}", command.get_program().display())),
    }
}

/// Every process below this one. As it is a subreaper, no double fork gets one out.
fn descendants() -> Vec<Pid> {
    descendants_of(Pid::this())
}

/// The processor time and the resident bytes of `root` and all below it. That time includes what the
/// children that they have reaped had taken.
pub fn usage(root: u32) -> Option<(Duration, u64)> {
    let stat = |pid: Pid| Process::new(pid.as_raw()).and_then(|it| it.stat()).ok();
    let root = Pid::from_raw(root.try_into().ok()?);
    let all = [stat(root)?].into_iter().chain(descendants_of(root).into_iter().filter_map(stat));
    let (ticks, pages) = all.fold((0, 0), |(ticks, pages), it| {
        (ticks + it.utime + it.stime + (it.cutime + it.cstime).unsigned_abs(), pages + it.rss)
    });
    Some((
        Duration::from_millis(ticks * 1000 / procfs::ticks_per_second()),
        pages * procfs::page_size(),
    ))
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
