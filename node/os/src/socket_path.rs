//! A socket's path is limited to 108 bytes, which a data directory may exceed. So this names it
//! through an open descriptor of its directory.

use std::{
    fs::File,
    io,
    os::fd::AsRawFd,
    path::{Path, PathBuf},
};

pub struct SocketPath {
    directory: File,
    name: &'static str,
}

impl SocketPath {
    pub fn of(directory: &Path, name: &'static str) -> io::Result<Self> {
        File::open(directory).map(|directory| Self { directory, name })
    }

    pub fn path(&self) -> PathBuf {
        format!("/proc/self/fd/{}/{}", self.directory.as_raw_fd(), self.name).into()
    }
}
