//! `volume backup`, `volume backups` and `volume verify`.

use anyhow::{Result, ensure};
use mesh_api::{
    BackUp, BackupLine, BackupView,
    client::{self, Client, Method, escape},
};
use mesh_core::{text, time::Timestamp};

use crate::{
    exit::Exit,
    output::{self, Column, or_dash, show_table},
    progress::Progress,
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_name = "NAME", required_unless_present = "all", conflicts_with = "all")]
    names: Vec<String>,
    /// Every volume that does not have `x-mesh.backup: false`
    #[arg(long)]
    all: bool,
    /// Accept a volume that has no files, though its last backup had some
    #[arg(long)]
    allow_empty: bool,
}

pub fn to_the_second(time: Timestamp) -> String {
    // Rounded up, so that `restore --at` with a listed time finds that backup.
    Timestamp(time.0.next_multiple_of(1000)).to_string().replace(".000Z", "Z")
}

pub fn short_id(backup: &BackupView) -> &str {
    backup.id.get(..8).unwrap_or(&backup.id)
}

pub async fn list(client: &Client, name: Option<String>) -> Result<()> {
    let columns: [Column<BackupView>; _] = [
        ("VOLUME", |it| it.volume.clone()),
        ("ID", |it| short_id(it).into()),
        ("TIME", |it| to_the_second(it.at)),
        ("SIZE", |it| text::bytes(it.bytes)),
        ("NODE", |it| it.node.clone()),
        ("VERIFIED", |it| or_dash(it.verified_at.map(to_the_second))),
    ];
    let filter = name.map(|it| format!("?volume={}", escape(&it))).unwrap_or_default();
    client.get(&format!("backups{filter}")).await.map(|all: Vec<_>| show_table(&all, columns))
}

pub async fn back_up(
    client: &Client,
    Options { names, all, allow_empty }: Options,
) -> Result<Exit> {
    let request = serde_json::to_vec(&BackUp { volumes: names, all, allow_empty })?;
    let describe = |line: &BackupLine, backup: &BackupView| {
        let frozen = (line.frozen_ms > 0)
            .then(|| format!("; its tasks were frozen for {} ms", line.frozen_ms));
        format!(
            "backed up as {}, {}{}",
            short_id(backup),
            text::bytes(backup.bytes),
            frozen.unwrap_or_default()
        )
    };
    follow(client, "backups", request, "backup", describe).await
}

pub async fn verify(client: &Client, name: &str) -> Result<Exit> {
    let describe = |_: &BackupLine, backup: &BackupView| {
        format!("backup {} from {} passed verification", short_id(backup), to_the_second(backup.at))
    };
    follow(
        client,
        &format!("volumes/{}/verify", escape(name)),
        Vec::new(),
        "verification",
        describe,
    )
    .await
}

async fn follow(
    client: &Client,
    path: &str,
    request: Vec<u8>,
    job: &str,
    describe: impl Fn(&BackupLine, &BackupView) -> String,
) -> Result<Exit> {
    let (mut progress, mut results) = (Progress::new(true), Vec::new());
    let each = |line: BackupLine| {
        let name = line
            .volume
            .as_ref()
            .map_or("the catalog".into(), |it| format!("{it} on {}", line.node));
        let outcome = match (&line.step, &line.backup, &line.error) {
            (Some(step), ..) => return progress.show_bytes(&name, step, line.done, line.total),
            (_, Some(backup), _) => describe(&line, backup),
            (.., error) => format!("the {job} failed: {}", error.as_deref().unwrap_or_default()),
        };
        progress.finish(&name);
        progress.tell(&text::one_line(&format!("{name}: {outcome}")), line.backup.is_none());
        results.push(line);
    };
    let following = client::lines(client.send(Method::POST, path, request).await?, each);
    let followed = tokio::select! {
        followed = following => Some(followed),
        _ = tokio::signal::ctrl_c() => None,
    };
    progress.clear();
    let Some(followed) = followed else {
        output::note(format_args!("interrupted; the {job} continues in the background"));
        return Ok(Exit::Interrupted);
    };
    followed.map_err(|error| {
        let advice = "`meshnode volume backups` shows what has been stored and verified";
        error.context(format!("lost the connection to the node during the {job}; {advice}"))
    })?;
    ensure!(!results.is_empty(), "the node gave no result; check its log");
    output::show(&results, |_| {});
    Ok(if results.iter().all(|it| it.backup.is_some()) { Exit::Done } else { Exit::Error })
}
