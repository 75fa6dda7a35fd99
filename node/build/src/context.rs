//! A build's directory, as the archive that the engine's API takes.

use std::{
    fs,
    io::{self, BufWriter, Write},
    os::unix::fs::MetadataExt,
    path::{Component, Path, PathBuf},
};

use anyhow::{Context as _, Result};
use mesh_compose::Build;
use tar::{Builder, Header};

use crate::ignore::Ignore;

const IGNORE_FILE: &str = ".dockerignore";
/// The name in the archive of a Dockerfile that is inline, or outside the directory.
const ADDED_DOCKERFILE: &str = ".meshnode.dockerfile";

pub struct Context {
    directory: PathBuf,
    /// The Dockerfile's path in the archive.
    pub dockerfile: String,
    ignore: Ignore,
    /// The Dockerfile and the ignore file. The engine needs both, even if they are ignored.
    added: [(String, Vec<u8>); 2],
}

impl Context {
    pub fn read(build: &Build) -> Result<Self> {
        let directory = PathBuf::from(&build.context);
        let path = directory.join(build.dockerfile.as_deref().unwrap_or("Dockerfile"));
        let instructions = match &build.dockerfile_inline {
            Some(text) => text.clone().into_bytes(),
            None => fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?,
        };
        let own_rules = PathBuf::from(format!("{}{IGNORE_FILE}", path.display()));
        let usual_rules = directory.join(IGNORE_FILE);
        let rules_file = [&own_rules, &usual_rules].into_iter().find(|it| it.exists());
        let mut rules =
            rules_file.map(|it| mesh_compose::read_text(it)).transpose()?.unwrap_or_default();
        let ignore = Ignore::parse(&rules)?;

        let is_plain = |it: &&Path| it.components().all(|it| matches!(it, Component::Normal(_)));
        let inside = path
            .strip_prefix(&directory)
            .ok()
            .filter(|it| is_plain(it) && build.dockerfile_inline.is_none());
        if inside.is_none() {
            rules += &format!("\n{ADDED_DOCKERFILE}\n");
        }
        if rules_file != Some(&usual_rules) {
            rules += &format!("\n{IGNORE_FILE}\n");
        }
        let dockerfile = inside.map_or(ADDED_DOCKERFILE.into(), |it| it.display().to_string());
        let added = [(dockerfile.clone(), instructions), (IGNORE_FILE.into(), rules.into_bytes())];
        Ok(Self { directory, dockerfile, ignore, added })
    }

    pub fn write(&self, to: impl Write) -> io::Result<()> {
        let mut archive = Builder::new(BufWriter::with_capacity(1 << 16, to));
        self.add_entries(&mut archive, Path::new(""))?;
        for (path, content) in &self.added {
            archive.append_data(&mut header(0o644, content.len() as u64, 0), path, &content[..])?;
        }
        archive.into_inner()?.flush()
    }

    fn add_entries(&self, archive: &mut Builder<impl Write>, within: &Path) -> io::Result<()> {
        let mut names: Vec<_> = fs::read_dir(self.directory.join(within))?
            .map(|it| Ok(it?.file_name()))
            .collect::<io::Result<_>>()?;
        names.sort();
        for path in names.iter().map(|name| within.join(name)) {
            let (source, is_ignored) = (self.directory.join(&path), self.ignore.excludes(&path));
            let naming = |error: io::Error| {
                io::Error::new(error.kind(), format!("{}: {error}", source.display()))
            };
            if !is_ignored && self.added.iter().all(|(it, _)| Path::new(it) != path) {
                add(archive, &source, &path).map_err(naming)?;
            }
            if (!is_ignored || self.ignore.may_include_within(&path))
                && source.symlink_metadata()?.is_dir()
            {
                self.add_entries(archive, &path).map_err(naming)?;
            }
        }
        Ok(())
    }
}

/// Sockets, pipes and devices are left out.
fn add(archive: &mut Builder<impl Write>, source: &Path, path: &Path) -> io::Result<()> {
    let found = source.symlink_metadata()?;
    let size = if found.is_file() { found.len() } else { 0 };
    let mut header = header(found.mode() & 0o7777, size, found.mtime().try_into().unwrap_or(0));
    if found.is_symlink() {
        header.set_entry_type(tar::EntryType::Symlink);
        archive.append_link(&mut header, path, source.read_link()?)
    } else if found.is_dir() {
        header.set_entry_type(tar::EntryType::Directory);
        archive.append_data(&mut header, path, io::empty())
    } else if found.is_file() {
        archive.append_data(&mut header, path, io::Read::take(fs::File::open(source)?, size))
    } else {
        Ok(())
    }
}

/// Every entry is owned by root, as in the archive that `docker build` sends.
fn header(mode: u32, size: u64, modified: u64) -> Header {
    let mut header = Header::new_gnu();
    header.set_entry_type(tar::EntryType::Regular);
    header.set_mode(mode);
    header.set_size(size);
    header.set_mtime(modified);
    header.set_uid(0);
    header.set_gid(0);
    header
}
