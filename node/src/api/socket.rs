//! The socket's file, which only its owner can open.

use std::{
    fs,
    os::unix::{fs::FileTypeExt, net::UnixStream},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tokio::net::UnixListener;

/// Removes the file when dropped.
pub struct Socket(PathBuf);

impl Socket {
    /// Checks that `path` can be used, before the node creates or joins a mesh.
    pub fn claim(path: PathBuf) -> Result<Self> {
        const LONGEST_PATH: usize = 107;
        let shown = path.display();
        if path.as_os_str().len() > LONGEST_PATH {
            bail!(
                "the socket's path {shown} is over {LONGEST_PATH} bytes; use a shorter --socket \
                 or --data-dir"
            );
        }
        match fs::symlink_metadata(&path) {
            Ok(file) if !file.file_type().is_socket() => {
                bail!("{shown} is not a socket; choose another --socket")
            }
            Ok(_) if UnixStream::connect(&path).is_ok() => {
                bail!("the socket {shown} is in use; choose another --socket")
            }
            Ok(_) => fs::remove_file(&path).with_context(|| format!("cannot replace {shown}"))?,
            Err(_) => {}
        }
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// The daemon's umask keeps others out from the first moment.
    pub fn bind(&self) -> Result<UnixListener> {
        let bind = || {
            let listener = UnixListener::bind(&self.0)?;
            fs::set_permissions(&self.0, std::os::unix::fs::PermissionsExt::from_mode(0o600))
                .map(|()| listener)
        };
        bind().with_context(|| format!("cannot create the socket {}", self.0.display()))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}
