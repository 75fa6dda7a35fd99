//! The sessions in which a volume's files leave this node, or an archive arrives.

use std::{
    collections::BTreeMap,
    fs::{self, Permissions},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, Result, bail, ensure};
use mesh_core::catalog::{Location, state, view::backups};
use mesh_keeper::session::{Ends, Session};
use mesh_volume::Sender;
use mesh_wire::{
    peer::OpenVolumes,
    session::{Input, Output},
    volume::{Round, Transfer},
};
use tokio::task::spawn_blocking;

use super::{
    rounds::{self, CALLER_GONE, CHUNK_BYTES},
    snapshot::Snapshot,
    store::Store,
};
use crate::{agent::host::Host, catalog::write_deadline};

pub fn open(host: &Arc<Host>, call: OpenVolumes) -> Session {
    let host = host.clone();
    rounds::serve(async move |ends| {
        transfer(&host, call, Pipe { ends, unread: io::Cursor::default() }).await
    })
}

async fn transfer(host: &Arc<Host>, call: OpenVolumes, pipe: Pipe) -> Result<()> {
    let (store, scratch) = (Store::open(host, call.in_engine).await?, host.data.path().to_owned());
    let first = call.names.first().context("no volume was named")?;
    match call.transfer {
        Transfer::Changes => {
            let mut roots = Vec::new();
            for name in &call.names {
                // A service that has never started has no volume yet.
                store
                    .locate(&Location::Volume { name: name.clone(), in_engine: call.in_engine })
                    .await?;
                roots.push(store.find_or_make(name).await?);
            }
            send_rounds(&roots, &scratch, pipe.ends).await
        }
        Transfer::Export | Transfer::ExportWithoutSnapshot(()) => {
            host.until_in_place(first).await;
            let root = store.find(first).await?.context("the volume does not exist on its node")?;
            let location = Location::Volume { name: first.clone(), in_engine: call.in_engine };
            match call.transfer {
                Transfer::Export => export_one_instant(host, location, root, pipe).await,
                _ => export(root, pipe, None).await,
            }
        }
        Transfer::Import => {
            let staged = store.stage().await?;
            let imported = async {
                let root = staged.path.clone();
                // The default, for an archive that has no entry for its root.
                inherit_access(&root, store.find(first).await?.as_deref())?;
                let read = move || {
                    let mut pipe = pipe;
                    mesh_volume::import(&root, &scratch, &mut pipe)?;
                    // Padding may follow, and we must see that the caller has sent everything.
                    anyhow::Ok(io::copy(&mut pipe, &mut io::sink())?)
                };
                spawn_blocking(read).await??;
                let catalog = host.replica.fresh(write_deadline()).await?;
                state::refuse_if_moving(&catalog, first)?;
                ensure!(
                    state::users_of_copy(&catalog, first, host.me).is_empty(),
                    "a task started using the volume during the import"
                );
                let is_elsewhere = catalog.volumes.0.get(first).is_some_and(|it| {
                    !it.holders.is_empty()
                        && !it.holders.contains(&host.me)
                        && !it.home.is_some_and(|home| catalog.is_out_of_reach(home))
                });
                ensure!(
                    !is_elsewhere,
                    "the volume came into use on another node during the import"
                );
                if let Some(container) = store.foreign_writer(first).await? {
                    bail!("the container {container} is using the volume; stop it first");
                }
                store.install(&staged, first).await
            };
            let imported = imported.await;
            store.discard(&staged).await;
            imported
        }
    }
}

async fn export_one_instant(
    host: &Arc<Host>,
    location: Location,
    root: PathBuf,
    pipe: Pipe,
) -> Result<()> {
    let (catalog, node) =
        (host.replica.catalog(), host.node().context("this node has been removed")?);
    // So a volume that is too large for a mirror can still be exported, once it is suspended.
    if backups::writers(&catalog, &node, std::slice::from_ref(&location)).is_empty() {
        return export(root, pipe, Some(SystemTime::now())).await;
    }
    let source = backups::sources(&catalog).into_iter().find(|it| it.location == location);
    let timeout = source.map(|it| it.policy).unwrap_or_default().freeze_timeout;
    let (name, caller) = (location.key().clone(), pipe.ends.output.clone());
    let is_wanted = Arc::new(move |_, _| !caller.is_closed());
    let snapshot = Snapshot::take(host, &[(name.clone(), location)], timeout, is_wanted).await?;
    let exported = export(snapshot.parent_of(0).join(name), pipe, None).await;
    snapshot.discard().await;
    exported
}

/// With `idle_since`, it fails if anything has changed since then.
async fn export(root: PathBuf, pipe: Pipe, idle_since: Option<SystemTime>) -> Result<()> {
    let check = {
        let root = root.clone();
        move || {
            let has_changed =
                idle_since.map(|it| mesh_volume::changed_since(&root, it)).transpose()?;
            ensure!(
                has_changed != Some(true),
                "the volume was written to during the export; try again"
            );
            Ok(())
        }
    };
    spawn_blocking(move || {
        mesh_volume::export(&root, BufWriter::with_capacity(CHUNK_BYTES, pipe), check)
    })
    .await?
}

fn inherit_access(new: &Path, old: Option<&Path>) -> io::Result<()> {
    let Some(old) = old.map(fs::metadata).transpose()? else {
        return fs::set_permissions(new, Permissions::from_mode(0o755));
    };
    chown(new, Some(old.uid()), Some(old.gid()))?;
    fs::set_permissions(new, old.permissions())
}

async fn send_rounds(roots: &[PathBuf], scratch: &Path, mut ends: Ends) -> Result<()> {
    let senders = (0..).zip(roots).map(|(volume, root)| Ok((volume, Sender::new(root, scratch)?)));
    let mut senders = senders.collect::<Result<BTreeMap<u32, _>>>()?;
    while let Some(Round { volume, is_last }) = rounds::next_request(&mut ends).await? {
        let sender = senders.remove(&volume).context("there is no such volume")?;
        senders.insert(volume, rounds::send(sender, is_last, None, &ends).await?);
    }
    Ok(())
}

/// A session's end, for use on a blocking thread.
struct Pipe {
    ends: Ends,
    unread: io::Cursor<Vec<u8>>,
}

fn caller_gone() -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, CALLER_GONE)
}

impl Pipe {
    /// Returns `None` at the end of the input.
    fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        match self.ends.input.blocking_recv().ok_or_else(caller_gone)? {
            Input::Bytes(bytes) => Ok(Some(bytes.into_vec())),
            Input::Resize(_) | Input::End => Ok(None),
        }
    }

    fn send(&self, bytes: Vec<u8>) -> io::Result<()> {
        self.ends.output.blocking_send(Output::Stdout(bytes.into())).map_err(|_| caller_gone())
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.position() == self.unread.get_ref().len() as u64 {
            let Some(bytes) = self.receive()? else { return Ok(0) };
            self.unread = io::Cursor::new(bytes);
        }
        self.unread.read(buffer)
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(CHUNK_BYTES)];
        self.send(chunk.into()).map(|()| chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
