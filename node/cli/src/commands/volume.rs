//! `volume`.

use std::{
    fs::File,
    io::{IsTerminal, Write},
    os::fd::AsFd,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result};
use futures::TryStreamExt;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use mesh_api::{
    MoveView, MoveVolume, StandbyView, UseVolume, VolumeView,
    client::{Client, Method, escape},
};
use mesh_core::{catalog::MoveState, ids::Index, text};
use tokio::io::AsyncRead;
use tokio_util::io::ReaderStream;

use super::{
    failover::{self, Next},
    restore, volume_backup,
};
use crate::{
    exit::{Exit, invalid},
    output::{self, Column, say, show, show_table},
    progress::Progress,
    wait::{WaitOptions, Waiter, Watch},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough for the local daemon to be restarted.
const POLLS_MISSED: u32 = 100;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List volumes, with their nodes, standby copies, sizes and last backups
    Ls,
    /// Move a volume to another node, with the tasks that use it
    Move {
        name: String,
        /// The node to move to [default: the volume's standby]
        node: Option<String>,
        /// Cancel a move that is in progress
        #[arg(long)]
        cancel: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Make a standby copy the volume, after saying how much that loses
    Failover(failover::Options),
    /// Choose which node's copy of a volume to use, if there are several or its node is lost
    Use {
        name: String,
        node: String,
        /// Start with no data, on a node that has no copy
        #[arg(long)]
        empty: bool,
        /// Confirm switching to an older copy. Without this, only the copy's age is shown
        #[arg(long)]
        accept_data_loss: bool,
        #[command(flatten)]
        wait: WaitOptions,
    },
    /// Back up volumes and the catalog now, and wait
    Backup(volume_backup::Options),
    /// List backups, newest first
    Backups { name: Option<String> },
    /// Restore a volume's newest backup to a scratch volume, and check it
    Verify { name: String },
    /// Replace a volume's files with a backup's, and wait until its services run on them
    Restore(restore::Options),
    /// Export a volume as a tar archive, as it was at one instant
    Export {
        #[command(flatten)]
        archive: Archive,
        /// Read the files while tasks may be changing them; this freezes nothing, and needs no room
        #[arg(long)]
        no_snapshot: bool,
    },
    /// Import a tar archive, replacing a volume's files or creating the volume
    Import {
        #[command(flatten)]
        archive: Archive,
        /// What will use a new volume [default: containers, if the node has a container engine]
        #[arg(long = "for", value_name = "KIND", value_parser = ["containers", "processes"])]
        kind: Option<String>,
    },
    /// Delete volumes that no service uses, with their data
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
        /// Delete only the unused copies, such as those left behind by a move or a restore
        #[arg(long)]
        unused: bool,
    },
}

#[derive(clap::Args)]
pub struct Archive {
    name: String,
    /// The tar archive [default: standard output for export, standard input for import]
    file: Option<PathBuf>,
    /// The node to use, if the volume is new or exists on several nodes
    #[arg(long)]
    node: Option<String>,
}

impl Archive {
    fn path(&self) -> String {
        let node = self.node.as_ref().map(|it| format!("node={}&", escape(it)));
        format!("volumes/{}/archive?{}", escape(&self.name), node.unwrap_or_default())
    }

    /// `None` means the standard stream, which must not be a terminal.
    fn file(&self, is_terminal: bool) -> Result<Option<&Path>> {
        match self.file.as_deref().filter(|path| path.as_os_str() != "-") {
            None if is_terminal => {
                Err(invalid("cannot use a terminal for a tar archive; give a file, or use a pipe"))
            }
            file => Ok(file),
        }
    }
}

pub async fn run(client: &Client, command: Command) -> Result<Exit> {
    match command {
        Command::Ls => ls(client).await?,
        Command::Move { name, node, cancel: false, wait } => {
            let node = match node {
                Some(node) => node,
                None => standby_of(client, &name).await?,
            };
            return move_volume(client, &name, &node, &mut Waiter::new(&wait)?).await;
        }
        Command::Failover(options) => {
            let waiter = &mut Waiter::new(&options.wait)?;
            return match failover::fail_over(client, &options, waiter).await? {
                Next::Exit(exit) => Ok(exit),
                Next::MoveTo(node) => move_volume(client, &options.name, &node, waiter).await,
            };
        }
        Command::Move { name, .. } => {
            let path = format!("volumes/{}/move", escape(&name));
            client.send(Method::DELETE, &path, Vec::new()).await?;
            say(format_args!("volume {name} stays where it is"));
        }
        Command::Use { name, node, empty, accept_data_loss, wait } => {
            let (request, mut waiter) =
                (UseVolume { node, empty, accept_data_loss }, Waiter::new(&wait)?);
            let changed =
                client.change(&format!("volumes/{}/use", escape(&name)), &request).await?;
            show(&changed, |_| {});
            return waiter.wait(client, changed.services.iter().map(Watch::settled)).await;
        }
        Command::Backup(options) => return volume_backup::back_up(client, options).await,
        Command::Backups { name } => volume_backup::list(client, name).await?,
        Command::Verify { name } => return volume_backup::verify(client, &name).await,
        Command::Restore(options) => return restore::restore(client, options).await,
        Command::Export { archive, no_snapshot } => export(client, &archive, !no_snapshot).await?,
        Command::Import { archive, kind } => import(client, &archive, kind).await?,
        Command::Rm { names, unused } => {
            let (part, copies) =
                if unused { ("/unused", "the unused copies of ") } else { ("", "") };
            for name in names {
                let path = format!("volumes/{}{part}", escape(&name));
                client.changed(client.send(Method::DELETE, &path, Vec::new()).await?).await?;
                say(format_args!("removed {copies}volume {name}"));
            }
        }
    }
    Ok(Exit::Done)
}

async fn standby_of(client: &Client, name: &str) -> Result<String> {
    let all: Vec<VolumeView> = client.get("volumes").await?;
    let standbys = all.into_iter().filter(|it| it.name == name).flat_map(|it| it.standbys);
    let newest = standbys.min_by_key(|it| it.age_seconds.unwrap_or(u64::MAX)).map(|it| it.node);
    newest.ok_or_else(|| invalid(format!("volume {name} has no standby; name a node to move to")))
}

fn describe_standby(StandbyView { node, age_seconds, filling, .. }: &StandbyView) -> String {
    match age_seconds.map(Duration::from_secs) {
        Some(age) => format!("{node} ({} old)", text::duration(age)),
        None if *filling => format!("{node} (filling)"),
        None => format!("{node} (not usable)"),
    }
}

async fn ls(client: &Client) -> Result<()> {
    let columns: [Column<VolumeView>; _] = [
        ("VOLUME", |it| {
            it.path.iter().fold(it.name.clone(), |name, path| format!("{name} ({path})"))
        }),
        ("NODES", |it| match &it.moving_to {
            _ if it.restoring => format!("{} (being restored)", it.nodes.join(", ")),
            _ if it.lost => format!("{} (lost)", it.nodes.join(", ")),
            Some(node) => format!("{} (moving to {node})", it.nodes.join(", ")),
            None => it.nodes.join(", "),
        }),
        ("STANDBYS", |it| text::list(it.standbys.iter().map(describe_standby))),
        ("UNUSED COPIES", |it| {
            let name = |node: &String| {
                let set_aside = text::list(
                    it.set_aside.iter().filter(|it| it.node == *node).map(|it| &it.name),
                );
                if set_aside.is_empty() { node.clone() } else { format!("{node} ({set_aside})") }
            };
            text::list(it.unused_copies.iter().map(name))
        }),
        ("USED BY", |it| it.used_by.join(", ")),
        ("SIZE", |it| output::or_dash(it.bytes.map(text::bytes))),
        ("LAST BACKUP", |it| match it.last_backup_at {
            Some(at) => volume_backup::to_the_second(at),
            None if it.backup.enabled => "never".into(),
            None => "off".into(),
        }),
    ];
    let all: Vec<VolumeView> = client.get("volumes").await?;
    show_table(&all, columns);
    for VolumeView { name, backup, standbys, standbys_behind, lost, .. } in &all {
        let of_copy = |it: &StandbyView| {
            Some(format!("the standby copy on {}: {}", it.node, it.problem.as_ref()?))
        };
        let of_standbys = match standbys_behind.as_ref().filter(|_| !lost) {
            Some(why) => vec![format!("the standby copies are behind: {why}")],
            None => standbys.iter().filter_map(of_copy).collect(),
        };
        for problem in backup.problems.iter().chain(&of_standbys) {
            output::warn(text::one_line(&format!("{name}: {problem}")));
        }
    }
    if all.iter().any(|it| it.backup.enabled && !it.backup.has_target) {
        output::warn(
            "no volume is backed up, because the mesh has no backup target; set one with `meshnode \
             backup-target set`",
        );
    }
    Ok(())
}

pub async fn move_volume(
    client: &Client,
    name: &str,
    node: &str,
    waiter: &mut Waiter,
) -> Result<Exit> {
    let is_detached = waiter.detach;
    let moving = async {
        let changed = client
            .change(&format!("volumes/{}/move", escape(name)), &MoveVolume { node: node.into() })
            .await?;
        show(&changed, |_| {});
        let exit =
            if is_detached { Exit::Done } else { follow(client, name, changed.index).await? };
        anyhow::Ok((exit, changed))
    };
    match waiter.until_interrupted(moving).await {
        Ok(Ok((Exit::Done, changed))) => {
            waiter.wait(client, changed.services.iter().map(Watch::settled)).await
        }
        Ok(moved) => moved.map(|(exit, _)| exit),
        Err(exit) => {
            output::note(format_args!(
                "stopped waiting; if the move has started, it continues in the background. Cancel \
                 it with `meshnode volume move {name} --cancel`"
            ));
            Ok(exit)
        }
    }
}

/// Waits for move `id`. Without one, waits for any move of volume `name` that is in progress.
async fn follow(client: &Client, name: &str, mut id: Option<Index>) -> Result<Exit> {
    let (mut progress, mut missed) = (Progress::new(true), 0);
    loop {
        let moves: Vec<MoveView> = match client.get("moves").await {
            Ok(moves) => moves,
            Err(error) if missed == POLLS_MISSED => {
                return Err(error.context("lost the connection to the node; the move continues"));
            }
            Err(_) => {
                missed += 1;
                tokio::time::sleep(POLL_INTERVAL).await;
                continue;
            }
        };
        missed = 0;
        let is_under_way = |it: &&MoveView| {
            matches!(it.state, MoveState::Copying | MoveState::Switching)
                && it.volumes.iter().any(|it| it == name)
        };
        id = id.or_else(|| Some(moves.iter().find(is_under_way)?.id));
        let Some(id) = id else {
            say(format_args!("volume {name} is already on that node"));
            return Ok(Exit::Done);
        };
        let Some(it) = moves.iter().find(|it| it.id == id) else {
            anyhow::ensure!(
                moves.iter().all(|it| it.id < id),
                "the move of volume {name} has ended, but its result is no longer recorded; check \
                 `meshnode volume ls`"
            );
            // This node's copy of the catalog is behind.
            tokio::time::sleep(POLL_INTERVAL).await;
            continue;
        };
        let (MoveView { from, to, bytes, .. }, volumes) = (it, text::list(&it.volumes));
        let line = match (it.state, &it.waiting_for) {
            (MoveState::Copying, Some(why)) => format!("waiting: {why}"),
            (MoveState::Copying, None) => format!("copying from {from} to {to}"),
            (MoveState::Switching, _) => "stopping its tasks, and sending the last changes".into(),
            (MoveState::Done, _) if it.swapped_with_standby => {
                format!("now on {to}; {from} becomes its standby")
            }
            (MoveState::Done, _) => format!(
                "now on {to}; the copy on {from} stays until `meshnode volume rm --unused {}`",
                it.volumes.join(" ")
            ),
            (MoveState::Failed, _) => {
                format!("still on {from}: the move was {}", it.error.as_deref().unwrap_or_default())
            }
        };
        if let MoveState::Done | MoveState::Failed = it.state {
            progress.finish(&volumes);
            progress.tell(
                &text::one_line(&format!("{volumes}: {line}")),
                it.state == MoveState::Failed,
            );
            return Ok(if it.state == MoveState::Failed { Exit::Halted } else { Exit::Done });
        }
        let is_copying = it.state == MoveState::Copying && it.waiting_for.is_none();
        progress.show_bytes(
            &volumes,
            &line,
            it.bytes_sent.unwrap_or(0),
            if is_copying { *bytes } else { 0 },
        );
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

async fn export(client: &Client, archive: &Archive, snapshot: bool) -> Result<()> {
    let file = archive.file(std::io::stdout().is_terminal())?;
    let unwritable =
        || format!("cannot write {}", file.unwrap_or("the archive".as_ref()).display());
    // Only a complete archive replaces an existing file. A pipe or device is written directly.
    let directory =
        file.filter(|it| it.is_file() || !it.exists()).map(|it| it.parent().unwrap_or(it));
    let mut whole = directory
        .map(|it| tempfile::NamedTempFile::new_in(Path::new(".").join(it)))
        .transpose()
        .with_context(unwritable)?;
    let mut output: Box<dyn Write> = match (&mut whole, file) {
        (Some(whole), _) => Box::new(whole.reopen()?),
        (None, Some(file)) => Box::new(File::create(file).with_context(unwritable)?),
        (None, None) => Box::new(File::from(std::io::stdout().as_fd().try_clone_to_owned()?)),
    };
    let mut pieces = client
        .read(&format!("{}snapshot={snapshot}", archive.path()))
        .await?
        .into_body()
        .into_data_stream();
    let copying = async {
        while let Some(piece) =
            pieces.try_next().await.context("the archive is incomplete; check the node's log")?
        {
            output.write_all(&piece).with_context(unwritable)?;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        copied = copying => copied?,
        _ = tokio::signal::ctrl_c(), if whole.is_some() => {
            anyhow::bail!("interrupted; nothing was written")
        }
    }
    if let Some((whole, file)) = whole.zip(file) {
        whole.as_file().sync_all().with_context(unwritable)?;
        whole.persist(file).with_context(unwritable)?;
    }
    Ok(())
}

async fn import(client: &Client, archive: &Archive, kind: Option<String>) -> Result<()> {
    let input: Box<dyn AsyncRead + Send + Unpin> = match archive
        .file(std::io::stdin().is_terminal())?
    {
        Some(file) => {
            let opened = tokio::fs::File::open(file).await;
            Box::new(
                opened.map_err(|why| invalid(format!("cannot read {}: {why}", file.display())))?,
            )
        }
        None => Box::new(tokio::io::stdin()),
    };
    let body = StreamBody::new(ReaderStream::with_capacity(input, 1 << 20).map_ok(Frame::data));
    let kind = kind.map(|it| format!("engine={}", it == "containers")).unwrap_or_default();
    let response = client
        .stream(Method::POST, &(archive.path() + &kind), Some("application/x-tar"), body)
        .await?;
    show(&client.changed(response).await?, |_| {
        say(format_args!("imported volume {}", archive.name))
    });
    Ok(())
}
