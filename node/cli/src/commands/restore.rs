//! `volume restore`.

use std::time::Duration;

use anyhow::{Result, ensure};
use mesh_api::{
    RestoreLost, RestoreView, RestoreVolume, RestoredView, Restoring,
    client::{Client, Method, escape},
};
use mesh_core::{catalog::MoveState, ids::Index, text, time::Timestamp};

use super::volume_backup::{short_id, to_the_second};
use crate::{
    exit::Exit,
    flags,
    output::{self, say, show},
    progress::Progress,
    wait::{WaitOptions, Waiter, Watch},
};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough for the local daemon to be restarted.
const POLLS_MISSED: u32 = 100;

#[derive(clap::Args)]
pub struct Options {
    #[arg(required_unless_present = "lost")]
    name: Option<String>,
    /// The backup's id [default: the newest backup]
    #[arg(long, value_name = "ID", conflicts_with = "at")]
    from: Option<String>,
    /// Restore the newest backup from this time or earlier, such as 2030-01-31T12:00Z or 2h
    #[arg(long, value_name = "TIME", value_parser = flags::instant)]
    at: Option<Timestamp>,
    /// Create a new volume from the backup, and leave the original alone
    #[arg(long = "as", value_name = "NEW")]
    new_name: Option<String>,
    /// The node to restore to [default: the volume's own, or any that suits if that is lost]
    #[arg(long)]
    node: Option<String>,
    /// Restore the newest backup of every volume whose node is lost
    #[arg(long, conflicts_with_all = ["name", "from", "at", "new_name", "cancel"])]
    lost: bool,
    /// Cancel a restore that is in progress
    #[arg(long, conflicts_with_all = ["from", "at", "new_name", "node"])]
    cancel: bool,
    #[command(flatten)]
    wait: WaitOptions,
}

pub async fn restore(client: &Client, options: Options) -> Result<Exit> {
    let Options { name, from, at, new_name, node, cancel, wait, .. } = options;
    let path = name.as_ref().map(|it| format!("volumes/{}/restore", escape(it)));
    if let Some(path) = path.as_ref().filter(|_| cancel) {
        let changed = client.changed(client.send(Method::DELETE, path, Vec::new()).await?).await?;
        show(&changed, |_| say("cancelled the restore; nothing was changed"));
        return Ok(Exit::Done);
    }
    let mut waiter = Waiter::new(&wait)?;
    let restoring = async {
        say("looking up the backups in the repository");
        let begun: Restoring = match &path {
            Some(path) => client.post(path, &RestoreVolume { from, at, new_name, node }).await?,
            None => client.post("restores", &RestoreLost { node }).await?,
        };
        begun.warnings.iter().for_each(output::warn);
        begun.problems.iter().for_each(|it| output::note(text::one_line(it)));
        show(&begun, |it| {
            if it.restores.is_empty() && it.problems.is_empty() {
                say("no volume on a lost node needs restoring");
            }
        });
        let are_done = wait.detach || follow(client, begun.restores.clone()).await?;
        anyhow::Ok((are_done && begun.problems.is_empty(), begun.services))
    };
    match waiter.until_interrupted(restoring).await {
        Ok(Ok((true, mut services))) => {
            services.sort_by_key(|it| it.id);
            services.dedup_by_key(|it| it.id);
            waiter.wait(client, services.iter().map(Watch::settled)).await
        }
        // Services may be waiting for the data that is missing, so this does not wait for them.
        Ok(ended) => ended.map(|_| Exit::Halted),
        Err(exit) => {
            output::note(format_args!(
                "stopped waiting; if the restore has started, it continues in the background. \
                 Cancel it with `meshnode volume restore {} --cancel`",
                name.as_deref().unwrap_or("NAME")
            ));
            Ok(exit)
        }
    }
}

/// Waits for the restores `open`, and returns whether all have succeeded.
async fn follow(client: &Client, mut open: Vec<Index>) -> Result<bool> {
    let (mut progress, mut missed, mut are_done) = (Progress::new(true), 0, true);
    while !open.is_empty() {
        let all = match client.get::<Vec<RestoreView>>("restores").await {
            Err(error) if missed == POLLS_MISSED => {
                return Err(error.context(
                    "lost the connection to the node; `meshnode events` shows how the restore ends",
                ));
            }
            all => all,
        };
        missed = if all.is_ok() { 0 } else { missed + 1 };
        let all = all.unwrap_or_default();
        let is_forgotten =
            |id: &Index| all.iter().all(|it| it.id != *id) && all.iter().any(|it| it.id > *id);
        ensure!(
            !open.iter().any(is_forgotten),
            "the restore has ended, but its result is no longer recorded; check `meshnode events`"
        );
        for it in all.iter().filter(|it| open.contains(&it.id)).collect::<Vec<_>>() {
            let name = text::list(it.volumes.iter().map(|it| &it.destination));
            match (it.state, &it.waiting_for) {
                (MoveState::Copying, Some(why)) => {
                    progress.show_bytes(&name, &format!("waiting: {why}"), 0, 0)
                }
                (MoveState::Copying, None) => progress.show_bytes(
                    &name,
                    &format!("fetching to {}", it.node),
                    it.bytes_fetched,
                    it.bytes,
                ),
                (MoveState::Switching, _) => {
                    progress.show_bytes(&name, "stopping its tasks, and swapping the files", 0, 0)
                }
                (MoveState::Done | MoveState::Failed, _) => {
                    progress.finish(&name);
                    progress.tell(&outcome(it, &name), it.state == MoveState::Failed);
                    are_done &= it.state == MoveState::Done;
                    open.retain(|id| *id != it.id);
                }
            }
        }
        if !open.is_empty() {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
    Ok(are_done)
}

fn outcome(restore: &RestoreView, name: &str) -> String {
    if let Some(error) = &restore.error {
        return text::one_line(&format!(
            "{name}: the restore failed, and nothing was changed: {error}"
        ));
    }
    let describe = |RestoredView { destination, backup, set_aside_as }: &RestoredView| {
        let kept = match set_aside_as {
            Some(path) if path.starts_with('/') => {
                format!("; any files that it replaced are in {path}")
            }
            Some(other) => format!(
                "; the files that it replaced are kept as volume {other}, until `meshnode \
                 volume rm --unused {destination}`"
            ),
            None => String::new(),
        };
        let (node, id, at) = (&restore.node, short_id(backup), to_the_second(backup.at));
        text::one_line(&format!("{destination}: restored on {node} from backup {id} of {at}{kept}"))
    };
    Vec::from_iter(restore.volumes.iter().map(describe)).join("\n")
}
