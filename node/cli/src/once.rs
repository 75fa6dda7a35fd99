//! The commands that would do their work again if they were repeated, such as `trigger`.
//!
//! Each is sent with a request ID, and the mesh runs each ID only once. While the outcome is
//! unknown, the ID is kept in a file, so that running the same command again reuses it.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Result, bail};
use mesh_api::{
    CallerView, Changed, FailureKind, REQUEST_ID,
    client::{Client, HungUp, escape},
};
use mesh_core::ids::Digest;

use crate::{exit::failure_kind, output};

/// After this long, the same command counts as a new one. Less than a day, for daily cron jobs.
const KEPT_FOR: Duration = Duration::from_secs(12 * 3600);

#[derive(Clone, clap::Args)]
pub struct Once {
    /// An idempotency key: repeats with the same ID take effect once [default: a new ID, or the
    /// last attempt's if its outcome was unknown]
    #[arg(long, value_name = "ID", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    request_id: Option<String>,
}

impl Once {
    pub async fn change(self, client: &Client, path: &str) -> Result<Changed> {
        let send = async |id: &str| {
            let separator = if path.contains('?') { '&' } else { '?' };
            client.change(&format!("{path}{separator}{REQUEST_ID}={}", escape(id)), &()).await
        };
        let Some(mesh) = client.get::<CallerView>("caller").await?.mesh else {
            return match self.request_id {
                None => client.change(path, &()).await,
                Some(_) => bail!(
                    FailureKind::Refused
                        .because("this node's version does not support --request-id; upgrade it")
                ),
            };
        };
        if let Some(id) = self.request_id {
            return send(&id).await;
        }
        let name = Digest::of(format!("{mesh} {path}").as_bytes()).hex();
        let kept = directories().filter(|it| is_private(it)).map(|it| it.join(&name));
        let kept = kept.filter(|it| is_fresh(it)).find_map(|it| Some((read_id(&it)?, it)));
        let id = kept.as_ref().map_or_else(new_id, |(id, _)| id.clone());
        let result = send(&id).await;
        match &result {
            Ok(_) => kept.iter().for_each(|(_, file)| _ = fs::remove_file(file)),
            Err(error) if is_unknown(error) => {
                let is_kept = directories().any(|it| keep(&it, &name, &id).is_ok());
                let place = if is_kept { " from another machine or account" } else { "" };
                output::note(format_args!("To retry safely{place}, add --request-id {id}"));
            }
            // A refused retry says nothing about the first attempt, so keep the ID.
            Err(_) => {}
        }
        result
    }
}

pub fn is_unknown(error: &anyhow::Error) -> bool {
    error.is::<HungUp>() || failure_kind(error) == Some(FailureKind::OutcomeUnknown)
}

fn new_id() -> String {
    format!("{:016x}", rand::random::<u64>())
}

fn read_id(file: &Path) -> Option<String> {
    fs::read_to_string(file).ok().filter(|it| !it.is_empty())
}

pub fn user_cache() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let cache = variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    Some(cache?.join("meshnode"))
}

/// Where IDs are kept: in the user's cache, or in the temporary directory if there is no home.
fn directories() -> impl Iterator<Item = PathBuf> {
    let temporary = format!("meshnode-requests-{}", nix::unistd::geteuid());
    user_cache()
        .map(|it| it.join("requests"))
        .into_iter()
        .chain([std::env::temp_dir().join(temporary)])
}

/// Anyone who can write there could make the mesh ignore this user's commands as repeats.
fn is_private(directory: &Path) -> bool {
    fs::symlink_metadata(directory).is_ok_and(|it| {
        it.is_dir() && it.uid() == nix::unistd::geteuid().as_raw() && it.mode() & 0o022 == 0
    })
}

fn is_fresh(file: &Path) -> bool {
    let modified = fs::metadata(file).and_then(|it| it.modified());
    modified.is_ok_and(|at| at.elapsed().unwrap_or_default() < KEPT_FOR)
}

fn keep(directory: &Path, name: &str, id: &str) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    if !is_private(directory) {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    for old in fs::read_dir(directory)?.flatten().map(|it| it.path()).filter(|it| !is_fresh(it)) {
        let _ = fs::remove_file(old);
    }
    fs::write(directory.join(name), id)
}
