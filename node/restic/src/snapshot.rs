//! How a [`Backup`] is recorded in a restic snapshot. Stored tags keep their meaning for ever.

use mesh_core::{
    model::{Backup, BackupSubject, FileCount},
    time::Timestamp,
};
use serde::Deserialize;

pub const OWN_TAG: &str = "meshnode";
const CATALOG: &str = "catalog";

#[derive(Deserialize)]
pub struct Snapshot {
    pub id: String,
    time: String,
    #[serde(default)]
    hostname: String,
    tags: Option<Vec<String>>,
}

/// The one directory at the top of the snapshot.
pub fn directory_of(backup: &Backup) -> &str {
    backup.volume().unwrap_or(CATALOG)
}

pub fn series_tag(series: u64) -> String {
    format!("series={series:016x}")
}

/// The flags that make `restic backup` record `backup`. The time is in UTC.
pub fn flags(backup: &Backup) -> Vec<String> {
    let time = backup.at.to_string().replace('T', " ").replace('Z', "");
    vec![
        format!("--host={}", backup.mesh),
        format!("--time={time}"),
        format!("--tag={}", tags(backup).join(",")),
    ]
}

fn tags(Backup { node, series, size, subject, .. }: &Backup) -> Vec<String> {
    let mut tags = vec![OWN_TAG.into()];
    match subject {
        BackupSubject::Catalog { ancestors } => {
            tags.push(CATALOG.into());
            tags.extend(ancestors.iter().map(|it| format!("from={it}")));
        }
        BackupSubject::Volume { name, in_engine, is_per_node } => {
            tags.push(format!("volume={name}"));
            tags.extend(in_engine.then(|| "engine".into()));
            tags.extend(is_per_node.then(|| "per-node".into()));
        }
    }
    tags.extend([format!("node={node}"), series_tag(*series)]);
    tags.extend([format!("files={}", size.files), format!("bytes={}", size.bytes)]);
    tags
}

impl Snapshot {
    /// `None` unless meshnode made it.
    pub fn into_backup(self) -> Option<Backup> {
        let tags = self.tags?;
        let has = |tag: &str| tags.iter().any(|it| it == tag);
        let all = |key| tags.iter().filter_map(move |it| it.strip_prefix(key)?.strip_prefix('='));
        let one = |key| all(key).next();
        let subject = match has(CATALOG) {
            true => {
                BackupSubject::Catalog { ancestors: all("from").flat_map(str::parse).collect() }
            }
            false => BackupSubject::Volume {
                // It becomes part of a path.
                name: one("volume")
                    .filter(|it| mesh_core::model::check_volume_name(it).is_ok())?
                    .into(),
                in_engine: has("engine"),
                is_per_node: has("per-node"),
            },
        };
        Some(Backup {
            id: self.id,
            mesh: self.hostname.parse().ok()?,
            at: Timestamp(
                self.time.parse::<jiff::Timestamp>().ok()?.as_millisecond().try_into().ok()?,
            ),
            node: one("node")?.into(),
            series: u64::from_str_radix(one("series")?, 16).ok()?,
            size: FileCount {
                files: one("files")?.parse().ok()?,
                bytes: one("bytes")?.parse().ok()?,
            },
            subject,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tags_of_a_stored_snapshot_are_read_and_written_back_the_same() {
        let ending = "node=n1,series=00000000000000ff,files=2,bytes=9";
        for subject in ["volume=shop_db,engine,per-node", "catalog,from=0000000000000001"] {
            let stored = format!("meshnode,{subject},{ending}");
            let snapshot = Snapshot {
                id: "ab".into(),
                time: "2030-01-31T14:00:00.25+02:00".into(),
                hostname: "0000000000000002".into(),
                tags: Some(stored.split(',').map(String::from).collect()),
            };
            let expected = [
                "--host=0000000000000002",
                "--time=2030-01-31 12:00:00.250",
                &format!("--tag={stored}"),
            ];
            assert_eq!(flags(&snapshot.into_backup().unwrap()), expected);
        }
    }
}
