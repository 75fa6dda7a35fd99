//! Running one command, and checking how it ended.

use std::{
    fs::File,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

/// The binary under test. `MESHNODE_PROGRAM` names another build of it, such as an optimised one.
pub fn this_build() -> PathBuf {
    std::env::var_os("MESHNODE_PROGRAM").unwrap_or(env!("CARGO_BIN_EXE_meshnode").into()).into()
}

pub fn meshnode(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").stdin(Stdio::null());
    // Whatever engine the machine has is not the tests' to touch.
    command.env("DOCKER_HOST", "unix:///nonexistent");
    command
}

pub struct Running {
    child: Child,
    output: [File; 2],
}

#[derive(Debug)]
pub struct Finished {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let child = command
            .stdout(output[0].try_clone().unwrap())
            .stderr(output[1].try_clone().unwrap())
            .spawn()
            .unwrap();
        Self { child, output }
    }

    pub fn pid(&self) -> i32 {
        self.child.id() as i32
    }

    /// Its standard output and standard error so far.
    pub fn printed(&self) -> [String; 2] {
        self.output.each_ref().map(|file| {
            let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
            file.read_exact_at(&mut bytes, 0).unwrap();
            String::from_utf8_lossy(&bytes).into_owned()
        })
    }

    pub fn finish(self) -> Finished {
        self.finish_within(super::patience())
    }

    pub fn finish_within(mut self, patience: Duration) -> Finished {
        let began = std::time::Instant::now();
        let status = loop {
            if let Some(status) = self.child.try_wait().unwrap() {
                break status.code();
            }
            assert!(began.elapsed() < patience, "the command hangs: {:?}", self.printed());
            // Finely, since the benchmark times commands by this.
            std::thread::sleep(Duration::from_millis(1));
        };
        let [stdout, stderr] = self.printed();
        Finished { status, stdout, stderr }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    #[track_caller]
    pub fn ok(self) -> Self {
        self.exits(0)
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, Some(status), "\n{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        assert!(
            self.stdout.contains(text) || self.stderr.contains(text),
            "no {text:?} in:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }
}
