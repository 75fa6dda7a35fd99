//! Whether the mesh's data is being backed up.

use mesh_api::Check;
use mesh_core::{
    catalog::{
        BackupKey, Catalog,
        view::backups::{Timetable, sources},
    },
    text,
};
use mesh_os::clock;

use super::or_ok;

const OLDEST_RESTIC: (u32, u32) = (0, 14);
const PROBLEMS_SHOWN: usize = 16;

/// `is_needed` if the mesh has a backup target.
pub async fn restic(is_needed: bool) -> Vec<Check> {
    let finding = if is_needed { Check::problem } else { Check::warning };
    let remedy = "install the `restic` package, version 0.14 or later";
    match mesh_restic::version().await {
        Ok(found @ (major, minor)) => {
            let version = format!("restic {major}.{minor}");
            let is_old = (found < OLDEST_RESTIC)
                .then(|| finding("restic", format!("{version} is too old for backups"), remedy));
            or_ok(is_old.into_iter().collect(), "restic", format!("{version} is installed"))
        }
        Err(_) => vec![finding(
            "restic",
            "backups need the `restic` program, which was not found".to_owned(),
            remedy,
        )],
    }
}

pub fn examine(catalog: &Catalog) -> Vec<Check> {
    let mut sources = sources(catalog);
    sources.retain(|it| it.policy.enabled);
    let count = text::count(sources.len(), "volume");
    if catalog.backups.target.is_none() {
        let remedy = "run `meshnode backup-target set URL --password-file FILE`";
        let message =
            format!("the mesh has {count} and no backup target, so a lost disk loses that data");
        let finding = (!sources.is_empty()).then(|| Check::warning("backups", message, remedy));
        return or_ok(
            finding.into_iter().collect(),
            "backups",
            "the mesh has no volume to back up",
        );
    }
    let of_sources = sources.iter().map(|it| (it.key(), Timetable::of(catalog, it)));
    let all = of_sources.chain([(BackupKey::Catalog, Timetable::of_catalog(catalog))]);
    let findings = all.flat_map(|(key, timetable)| {
        let problems = timetable.map(|it| it.problems(clock::wall())).unwrap_or_default();
        let remedy = "fix the cause, and run `meshnode volume backup` or `meshnode volume verify`";
        problems.into_iter().map(move |it| {
            Check::problem("backups", format!("{}: {it}", key.describe(catalog)), remedy)
        })
    });
    or_ok(
        findings.take(PROBLEMS_SHOWN).collect(),
        "backups",
        format!("no backup of the catalog or of {count} has failed or is overdue"),
    )
}
