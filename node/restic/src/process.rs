//! One run of restic.

use std::{
    collections::VecDeque,
    ffi::{OsStr, OsString},
    io,
    path::Path,
    process::Stdio,
    time::Duration,
};

use mesh_core::{catalog::BackupTarget, model::FileCount, text};
use mesh_os::child;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader},
    process::{Child, Command},
    time::{Instant, interval, timeout},
};

use crate::secrets;

const PROGRAM: &str = "restic";
/// What restic needs of the daemon's environment, to find its helpers and to reach the storage.
const INHERITED: &[&str] = &[
    "PATH",
    "HOME",
    "TMPDIR",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
    "http_proxy",
    "https_proxy",
    "no_proxy",
];
/// Enough to list some 100,000 snapshots.
const MAX_OUTPUT_BYTES: usize = 64 << 20;
/// The Go runtime reads and writes a little even when it is idle, which is no progress.
pub const IDLE_IO_BITS: u32 = 14;
const ERROR_LINES: usize = 8;
const ERROR_LINE_BYTES: u64 = 4096;
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// How long an interrupted restic gets to remove its lock.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the `restic` program is not installed; install version 0.14 or later")]
    NotInstalled,
    #[error("cannot run restic: {0}")]
    Io(#[from] io::Error),
    #[error("wrong password for the backup repository")]
    WrongPassword,
    #[error("cannot open the backup repository: {0}")]
    Missing(String),
    #[error(
        "another restic process has locked the repository; if none is running, use `restic unlock \
         --remove-all`"
    )]
    Locked,
    #[error(
        "restic made no progress for {}; check that the storage can be reached",
        text::duration(*.0)
    )]
    Stalled(Duration),
    #[error("restic stored {0}, but the data has {1}")]
    Incomplete(FileCount, FileCount),
    #[error("cannot understand restic's output; it must be version 0.14 or later")]
    Unreadable,
    #[error("restic failed: {0}")]
    Failed(String),
}

pub enum Event<'a> {
    /// Of standard output.
    Line(&'a [u8]),
    /// The bytes that the process has read and written so far.
    Io { read: u64, written: u64 },
}

/// Returns a number that changes as long as the work goes on, if the event shows one.
type Follower<'a> = &'a mut (dyn FnMut(Event) -> Option<u64> + Send);

pub struct Invocation<'a> {
    target: &'a BackupTarget,
    cache: &'a Path,
    arguments: Vec<OsString>,
    directory: &'a Path,
    is_low_priority: bool,
    longest_stall: Duration,
}

impl<'a> Invocation<'a> {
    pub fn new(target: &'a BackupTarget, cache: &'a Path, longest_stall: Duration) -> Self {
        let (arguments, directory) = (Vec::new(), Path::new("/"));
        Self { target, cache, arguments, directory, is_low_priority: false, longest_stall }
    }

    pub fn with(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|it| it.as_ref().into()));
        self
    }

    pub fn within(self, directory: &'a Path) -> Self {
        Self { directory, ..self }
    }

    pub fn at_low_priority(self) -> Self {
        Self { is_low_priority: true, ..self }
    }

    /// The URL and the secrets go in the environment, which only the daemon's user can read.
    fn command(&self) -> Command {
        let inherited = INHERITED.iter().filter_map(|it| Some((it, std::env::var_os(it)?)));
        let mut command = Command::new(PROGRAM);
        command.args(&self.arguments).current_dir(self.directory).env_clear().envs(inherited);
        command.envs(&self.target.environment).env("TZ", "UTC").env("RESTIC_PROGRESS_FPS", "4");
        command.env("RESTIC_REPOSITORY", &self.target.url).env("RESTIC_CACHE_DIR", self.cache);
        command.env("RESTIC_PASSWORD", &self.target.password);
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        child::interrupt_with_parent(command.as_std_mut(), self.is_low_priority);
        command
    }

    pub async fn output(&self) -> Result<Vec<u8>> {
        let mut output = Vec::new();
        let mut follow = |event: Event| match event {
            Event::Line(line) => {
                output.extend(line.iter().take(MAX_OUTPUT_BYTES - output.len()));
                None
            }
            Event::Io { read, written } => Some((read + written) >> IDLE_IO_BITS),
        };
        self.run(&mut follow).await.map(|()| output)
    }

    /// Dropping this interrupts restic.
    pub async fn run(&self, follow: Follower<'_>) -> Result<()> {
        let mut process = self.command().spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound if self.directory.is_dir() => Error::NotInstalled,
            _ => error.into(),
        })?;
        let pipes = process.stdout.take().zip(process.stderr.take());
        let (stdout, stderr) = pipes.ok_or(Error::Unreadable)?;
        let (pid, mut running) = (process.id().unwrap_or(0) as i32, Running(Some(process)));
        let mut said = VecDeque::new();
        let ended =
            tokio::try_join!(self.watch(stdout, pid, follow), keep_last_lines(stderr, &mut said));
        if let Err(Error::Stalled(_)) = &ended
            && let Some(last) = said.back()
        {
            // It retries for long, and says why each time.
            return Err(Error::Failed(self.excerpt(last)));
        }
        ended?;
        let Some(process) = &mut running.0 else { return Ok(()) };
        let status = process.wait().await?;
        if status.success() {
            return Ok(());
        }
        Err(self.explain(status, said.make_contiguous()))
    }

    async fn watch(
        &self,
        stdout: impl AsyncRead + Unpin,
        pid: i32,
        follow: Follower<'_>,
    ) -> Result<()> {
        let (mut stdout, mut line) = (BufReader::new(stdout).take(0), Vec::new());
        let (mut polls, mut progress) = (interval(POLL_INTERVAL), (None, Instant::now()));
        loop {
            stdout.set_limit((MAX_OUTPUT_BYTES - line.len()) as u64);
            let reached = tokio::select! {
                read = stdout.read_until(b'\n', &mut line) => match read? {
                    0 if line.is_empty() => return Ok(()),
                    _ => follow(Event::Line(&std::mem::take(&mut line))),
                },
                _ = polls.tick() => {
                    let io = procfs::process::Process::new(pid).and_then(|it| it.io());
                    io.ok().and_then(|it| follow(Event::Io { read: it.rchar, written: it.wchar }))
                }
            };
            if reached.is_some() && reached != progress.0 {
                progress = (reached, Instant::now());
            } else if progress.1.elapsed() > self.longest_stall {
                return Err(Error::Stalled(self.longest_stall));
            }
        }
    }

    /// Before version 0.17 restic exits with 1 for any error, and only its text tells them apart.
    fn explain(&self, status: std::process::ExitStatus, said: &[String]) -> Error {
        let has = |words: &str| said.iter().any(|it| it.contains(words));
        let fatal = said.iter().rposition(|it| it.starts_with("Fatal: "));
        // "There were 2 errors" explains nothing without one of them.
        let mut reasons = Vec::from_iter(said.first().filter(|_| fatal != Some(0)));
        reasons.extend(fatal.map(|at| &said[at]).or(said.last().filter(|_| said.len() > 1)));
        let reasons = Vec::from_iter(reasons.into_iter().map(|it| self.excerpt(it))).join("; ");
        match status.code() {
            _ if has("wrong password or no key found") => Error::WrongPassword,
            _ if has("repository is already locked") => Error::Locked,
            Some(10) => Error::Missing(reasons),
            _ if has("Is there a repository at the following location?") => Error::Missing(reasons),
            _ if reasons.is_empty() => Error::Failed(status.to_string()),
            _ => Error::Failed(reasons),
        }
    }

    fn excerpt(&self, line: &str) -> String {
        text::clip(&secrets::scrub(self.target, line.trim_start_matches("Fatal: ")), 400)
    }
}

async fn keep_last_lines(
    stream: impl AsyncRead + Unpin,
    lines: &mut VecDeque<String>,
) -> Result<()> {
    let (mut stream, mut line) = (BufReader::new(stream), Vec::new());
    while (&mut stream).take(ERROR_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
        let text = String::from_utf8_lossy(&line);
        // Some errors come with a Go stack trace, whose lines have a tab or no space.
        if !text.starts_with('\t') && text.trim().contains(' ') {
            lines.drain(..(lines.len() + 1).saturating_sub(ERROR_LINES));
            lines.push_back(text.trim().into());
        }
        line.clear();
    }
    Ok(())
}

/// Interrupts the process when dropped, so that it removes its lock.
struct Running(Option<Child>);

impl Drop for Running {
    fn drop(&mut self) {
        let Some((pid, mut process)) = self.0.take().and_then(|it| Some((it.id()?, it))) else {
            return;
        };
        let _ = kill(Pid::from_raw(pid as i32), Signal::SIGINT);
        tokio::spawn(async move {
            if timeout(EXIT_TIMEOUT, process.wait()).await.is_err() {
                let _ = process.kill().await;
            }
        });
    }
}

/// The installed version's major and minor number.
pub async fn version() -> Result<(u32, u32)> {
    let output =
        Command::new(PROGRAM).arg("version").output().await.or(Err(Error::NotInstalled))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut numbers = text.split(' ').nth(1).unwrap_or_default().split('.').flat_map(str::parse);
    numbers.next().zip(numbers.next()).ok_or(Error::Unreadable)
}
