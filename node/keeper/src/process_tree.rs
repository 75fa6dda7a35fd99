//! The processes below a keeper.

use std::{collections::BTreeSet, fs, io::PipeWriter};

use mesh_core::model::Exit;
use mesh_wire::keeper::Program;
use nix::{
    errno::Errno,
    sys::{
        signal::{Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use procfs::process::Process;

use crate::spawn;

/// One run of a process task: its main process, and all that comes of it.
pub struct ProcessTree {
    pub main: Pid,
    /// The main process's.
    pub exit: Option<Exit>,
    asked: BTreeSet<Pid>,
}

impl ProcessTree {
    pub fn start(program: &Program, [stdout, stderr]: [PipeWriter; 2]) -> Result<Self, String> {
        let mut command = spawn::command(program, &program.argv, false);
        match command.stdout(stdout).stderr(stderr).spawn() {
            Ok(child) => Ok(Self {
                main: Pid::from_raw(child.id() as i32),
                exit: None,
                asked: BTreeSet::new(),
            }),
            Err(error) => Err(format!("`{}`: {error}", command.get_program().display())),
        }
    }

    /// Returns the main process's exit once the last of the tree is gone.
    pub fn reap(&mut self) -> Option<Exit> {
        loop {
            let exit = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
                Ok(WaitStatus::Exited(pid, code)) if pid == self.main => Exit::Code(code),
                Ok(WaitStatus::Signaled(pid, signal, _)) if pid == self.main => {
                    Exit::Signal(signal as i32)
                }
                Ok(WaitStatus::StillAlive) => return None,
                Err(Errno::ECHILD) => return Some(self.exit.unwrap_or(Exit::Unknown)),
                // nix has no name for a real-time signal, and reports such a death as an error.
                Err(_) if kill(self.main, None).is_err() => Exit::Unknown,
                _ => continue,
            };
            self.exit.get_or_insert(exit);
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

/// Every process below this one. As it is a subreaper, no double fork gets one out.
fn descendants() -> Vec<Pid> {
    let mut tree = children(Pid::this());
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
