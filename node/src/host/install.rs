//! `meshnode install`: puts this binary and its units in place, for `setup` and `node upgrade`.
//!
//! Other versions run this command, so its arguments must stay as they are.

use std::{
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use mesh_os::data_dir::sync_parent;
use nix::sys::stat::{Mode, umask};

/// The path that the units run, and that the package has.
const PROGRAM: &str = "/usr/bin/meshnode";
const SETTINGS: &str = "/etc/default/meshnode";
/// Where the package has them too, so that installing it later replaces them.
const UNIT_DIRECTORY: &str = "lib/systemd/system";
const UNITS: [(&str, &str); 2] = [
    ("meshnode.service", include_str!("../../../packaging/meshnode.service")),
    ("meshnode-guard.service", include_str!("../../../packaging/meshnode-guard.service")),
];

pub fn install(destination: &Path) -> Result<()> {
    umask(Mode::from_bits_truncate(0o022));
    let program = File::open("/proc/self/exe")?;
    if destination != Path::new(PROGRAM) {
        return replace(destination, program, 0o755);
    }
    if has_package() {
        return install_package(program);
    }
    write_files(Path::new("/"), program)?;
    if !Path::new(SETTINGS).exists() {
        // Private, because the join token may be put there.
        replace(SETTINGS.as_ref(), &include_bytes!("../../../packaging/default")[..], 0o600)?;
    }
    run(Command::new("systemctl").arg("daemon-reload"))
}

fn has_package() -> bool {
    let owner = Command::new("dpkg-query").args(["--search", PROGRAM]).output();
    owner.is_ok_and(|it| it.stdout.starts_with(b"meshnode:"))
}

/// Makes a package of this binary from the one that is installed, so that dpkg knows what is there.
fn install_package(program: File) -> Result<()> {
    let work = tempfile::tempdir_in("/var/tmp").context("cannot write to /var/tmp")?;
    write_files(&work.path().join("root"), program)?;
    let mut script = Command::new("sh");
    script.args(["-c", include_str!("../../../packaging/repack")]).current_dir(work.path());
    run(&mut script).context("cannot install the package")
}

fn write_files(root: &Path, program: File) -> Result<()> {
    replace(&root.join(PROGRAM.trim_start_matches('/')), program, 0o755)?;
    let directory = root.join(UNIT_DIRECTORY);
    UNITS.iter().try_for_each(|(name, text)| replace(&directory.join(name), text.as_bytes(), 0o644))
}

/// A running program keeps its old file, and a crash leaves the old one or the new.
fn replace(path: &Path, mut content: impl Read, mode: u32) -> Result<()> {
    let mut write = || {
        let directory = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
        let mut file = fs::create_dir_all(directory)
            .and_then(|()| tempfile::NamedTempFile::new_in(directory))?;
        io::copy(&mut content, file.as_file_mut())?;
        file.as_file().set_permissions(Permissions::from_mode(mode))?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        sync_parent(path)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().display().to_string();
    let status =
        command.stdin(Stdio::null()).status().with_context(|| format!("cannot run {name}"))?;
    ensure!(status.success(), "{name} ended with {status}");
    Ok(())
}
