//! The binary that `setup` and `node upgrade` send to hosts.

use std::{fs::File, path::PathBuf};

use anyhow::{Context, Result};
use mesh_core::ids::Digest;
use mesh_image::Blob;

use crate::exit::invalid;

#[derive(clap::Args)]
pub struct ProgramOptions {
    /// The Linux binary to install [default: this one]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

pub struct Program {
    pub path: PathBuf,
    pub blob: Blob,
    /// Known only of this binary. A host tries any binary before it installs it.
    architecture: Option<&'static str>,
}

impl Program {
    pub fn open(ProgramOptions { binary }: ProgramOptions) -> Result<Self> {
        let (path, architecture) = match binary {
            Some(path) => (path, None),
            None if cfg!(target_os = "linux") => {
                (std::env::current_exe()?, Some(std::env::consts::ARCH))
            }
            None => {
                return Err(invalid(
                    "this binary is not for Linux; give one that is with --binary",
                ));
            }
        };
        let measure = |file: File| {
            Ok(Blob { size: file.metadata()?.len(), digest: Digest::of_stream(file)? })
        };
        let blob = File::open(&path).and_then(measure);
        let blob = blob.with_context(|| format!("cannot read {}", path.display()));
        Ok(Self { blob: blob.map_err(|error| invalid(format!("{error:#}")))?, path, architecture })
    }

    /// Why it cannot run on a host of `architecture`.
    pub fn mismatch(&self, architecture: &str) -> Option<String> {
        let own = self.architecture.filter(|it| *it != architecture)?;
        Some(format!(
            "its host is {architecture}, and this binary is for {own}; give one for {architecture} \
             with --binary"
        ))
    }
}
