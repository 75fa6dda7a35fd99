//! `backup-target`.

use std::path::PathBuf;

use anyhow::Result;
use mesh_api::{
    BackupTargetSet, BackupTargetView, SetBackupTarget,
    client::{Client, Method},
};
use mesh_core::text;

use super::volume_backup::to_the_second;
use crate::{
    exit::invalid,
    flags,
    output::{self, or_dash, say, say_line, show},
};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create or open a restic repository, and back up every volume and the catalog to it
    Set {
        /// As restic spells it, such as s3:https://HOST/BUCKET or sftp:USER@HOST:/PATH
        url: String,
        /// A file with the repository's password
        #[arg(long, value_name = "FILE")]
        password_file: PathBuf,
        /// A file with the storage's variables, such as AWS_ACCESS_KEY_ID
        #[arg(long, value_name = "FILE")]
        env_file: Option<PathBuf>,
        /// When to back up volumes that have no schedule of their own [default: "0 3 * * *"]
        #[arg(long, value_name = "CRON")]
        schedule: Option<String>,
    },
    /// Show the backup target, without its secrets
    Show,
    /// Stop backing up. The repository and its backups stay
    Rm,
}

pub async fn run(client: &Client, command: Command) -> Result<()> {
    match command {
        Command::Set { url, password_file, env_file, schedule } => {
            // Not checked by clap, whose error would repeat a URL that may hold a password.
            let url = flags::repository(&url).map_err(invalid)?;
            let password =
                flags::secret_text(&password_file).map_err(|it| invalid(format!("{it:#}")))?;
            let read =
                |path: PathBuf| mesh_compose::read_env_file(&path, |it| std::env::var(it).ok());
            let environment = env_file.map(read).transpose()?.unwrap_or_default();
            let set: BackupTargetSet = client
                .post("backup-target", &SetBackupTarget { url, password, environment, schedule })
                .await?;
            set.warnings.iter().for_each(output::warn);
            show(&set, |it| it.target.iter().for_each(|target| explain(target, it.created)));
        }
        Command::Show => {
            show(&client.get::<Option<BackupTargetView>>("backup-target").await?, |it| match it {
                Some(target) => print(target),
                None => {
                    say("the mesh has no backup target; set one with `meshnode backup-target set`")
                }
            })
        }
        Command::Rm => {
            let response = client.send(Method::DELETE, "backup-target", Vec::new()).await?;
            show(&client.changed(response).await?, |_| {
                say("removed the backup target; the repository and its backups stay")
            });
        }
    }
    Ok(())
}

fn explain(BackupTargetView { url, next_backup_at, .. }: &BackupTargetView, is_new: bool) {
    say_line(format_args!("{} the repository {url}", if is_new { "created" } else { "opened" }));
    say(format_args!(
        "The next backups are at {}. To take them now, run `meshnode volume backup --all`.\n\
         Keep the password and the storage's keys somewhere outside this mesh: without them, no \
         backup can be restored.",
        or_dash(next_backup_at.map(to_the_second))
    ));
}

fn print(target: &BackupTargetView) {
    let rows = [
        ("Repository", target.url.clone()),
        ("Variables", text::list(&target.variables)),
        ("Mesh", target.mesh.clone()),
        ("Schedule", target.schedule.clone()),
        ("Next backup", or_dash(target.next_backup_at.map(to_the_second))),
        ("Catalog backed up", target.catalog_backup_at.map_or("never".into(), to_the_second)),
    ];
    rows.into_iter().for_each(|(title, value)| say_line(format_args!("{title:19}{value}")));
    target
        .problems
        .iter()
        .for_each(|it| output::warn(text::one_line(&format!("the catalog: {it}"))));
}
