//! Starting a process in a task's environment.

use std::{
    ffi::{CStr, CString},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, process::CommandExt},
    },
    path::PathBuf,
    process::{Command, Stdio},
};

use mesh_core::{ids::TaskId, model::Ulimit};
use mesh_wire::keeper::Program;
use nix::{
    fcntl::{OFlag, open},
    libc,
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::{
        prctl,
        resource::{Resource, getrlimit, setrlimit},
        signal::{SigHandler, SigSet, Signal},
        socket::{AddressFamily, SockFlag, SockType, socket},
        stat::{Mode, umask},
    },
    unistd::{Gid, Uid, getegid, geteuid, setgid, setgroups, setsid, setuid, write},
};

pub const TASK_VARIABLE: &str = "MESH_TASK";
/// The most that `select` can take. A program that needs more may raise it to the hard limit.
const DEFAULT_OPEN_FILES: u64 = 1024;

/// Marks a task's processes through the limit on file locks, which Linux does not enforce. Unlike a
/// variable, it reaches every descendant, and survives servers that rewrite their title.
pub(crate) fn mark(task: TaskId) -> u64 {
    task.0 >> 2 | 1 << 62
}

pub(crate) fn task_of(program: &Program) -> Option<TaskId> {
    program.environment.get(TASK_VARIABLE)?.parse().ok()
}

/// `argv` as the task would run it: with its user, directory and environment and none of the
/// caller's, in a process group of its own. It dies with the thread that starts it.
///
/// `on_terminal` makes its standard input, which the caller sets, its controlling terminal.
#[allow(unsafe_code)]
pub fn command(program: &Program, argv: &[String], on_terminal: bool) -> Command {
    let mut command = Command::new(argv.first().map_or("", String::as_str));
    command.args(argv.iter().skip(1)).env_clear().envs(&program.environment);
    command.current_dir(&program.directory).stdin(Stdio::null());
    if !on_terminal {
        command.process_group(0);
    }
    let members =
        |cgroup: &PathBuf| CString::new(cgroup.join("cgroup.procs").as_os_str().as_bytes());
    let cgroups: Vec<_> =
        program.cgroups.iter().map(|it| members(it).unwrap_or_default()).collect();
    let account = program.account.as_ref().map(|it| {
        let groups: Vec<_> = it.groups.iter().copied().map(Gid::from_raw).collect();
        (Uid::from_raw(it.uid), Gid::from_raw(it.gid), groups)
    });
    let read_only = program.read_only.iter().flat_map(|it| CString::new(it.as_os_str().as_bytes()));
    let read_only = Vec::from_iter(read_only);
    let own_ids = [geteuid().as_raw(), getegid().as_raw()];
    let offline = program.is_offline.then(|| own_ids.map(|id| format!("{id} {id} 1")));
    let terminal = std::io::stdin();
    let (open_files, mark) = (*program.open_files, task_of(program).map(mark));
    let in_child = move || {
        for members in &cgroups {
            write(open(members.as_c_str(), OFlag::O_WRONLY, Mode::empty())?, b"0")?;
        }
        if on_terminal {
            setsid()?;
            rustix::process::ioctl_tiocsctty(&terminal)?;
        }
        if let Some(id_maps) = &offline {
            go_offline(id_maps)?;
        }
        // Where mounting is not allowed, as in most containers, only permissions protect the files.
        let _ = mount_read_only(&read_only);
        shed_inheritance()?;
        match open_files {
            Some(Ulimit { soft, hard }) => setrlimit(Resource::RLIMIT_NOFILE, soft, hard)?,
            None => set_soft_limit(Resource::RLIMIT_NOFILE, DEFAULT_OPEN_FILES)?,
        }
        mark.map_or(Ok(()), |mark| set_soft_limit(Resource::RLIMIT_LOCKS, mark))?;
        umask(Mode::from_bits_truncate(0o022));
        if let Some((uid, gid, groups)) = &account {
            setgroups(groups)?;
            setgid(*gid)?;
            setuid(*uid)?;
        }
        // Last, as a change of user clears it.
        Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)
    };
    // SAFETY: these settings can be made only between fork and exec, where a closure must
    // neither allocate nor lock. This one makes system calls on values built beforehand.
    unsafe { command.pre_exec(in_child) };
    command
}

/// Uses a new mount namespace, which still follows the host's and leaves nothing to clean up.
fn mount_read_only(files: &[CString]) -> nix::Result<()> {
    const NONE: Option<&CStr> = None;
    if files.is_empty() {
        return Ok(());
    }
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, c"/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    for file in files.iter().map(CString::as_c_str) {
        mount(Some(file), file, NONE, MsFlags::MS_BIND, NONE)?;
        mount(NONE, file, NONE, MsFlags::MS_BIND | MsFlags::MS_REMOUNT | MsFlags::MS_RDONLY, NONE)?;
    }
    Ok(())
}

/// Enters a new network namespace. Without root that takes a user namespace too, in which `users`
/// and `groups` keep the process's own ids.
#[allow(unsafe_code)]
fn go_offline([users, groups]: &[String; 2]) -> nix::Result<()> {
    if unshare(CloneFlags::CLONE_NEWNET).is_err() {
        unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
        let files = [c"/proc/self/setgroups", c"/proc/self/uid_map", c"/proc/self/gid_map"];
        for (file, text) in files.into_iter().zip(["deny", users, groups]) {
            write(open(file, OFlag::O_WRONLY | OFlag::O_CLOEXEC, Mode::empty())?, text.as_bytes())?;
        }
    }
    let control = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut loopback = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ },
    };
    loopback.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
    // SAFETY: no crate sets an interface up without allocating, which is not allowed after a fork.
    // The request is complete, and outlives the call.
    let result = unsafe { libc::ioctl(control.as_raw_fd(), libc::SIOCSIFFLAGS as _, &loopback) };
    nix::errno::Errno::result(result).map(drop)
}

fn set_soft_limit(resource: Resource, soft: u64) -> nix::Result<()> {
    let (_, hard) = getrlimit(resource)?;
    setrlimit(resource, soft.min(hard), hard)
}

/// Undoes what would otherwise pass from whoever started the daemon to its tasks: blocked and
/// ignored signals, and open descriptors.
#[allow(unsafe_code)]
fn shed_inheritance() -> nix::Result<()> {
    for signal in Signal::iterator() {
        // SAFETY: only the kernel holds dispositions, and no handler is installed. It fails,
        // harmlessly, for the two signals that cannot be changed.
        let _ = unsafe { nix::sys::signal::signal(signal, SigHandler::SigDfl) };
    }
    // SAFETY: nix has no wrapper for this call. It takes no pointer, and closes nothing before
    // the exec. Kernels before 5.11 refuse it, and the descriptors stay.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, libc::c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC)
    };
    SigSet::empty().thread_set_mask()
}
