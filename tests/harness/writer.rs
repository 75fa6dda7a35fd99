//! A task that writes numbered rows to two volumes, and records what it found there.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{Finished, Mesh, Running, eventually, number, overlay, until};

/// `uploads` never has more rows than `data`, and never two fewer. With the file `stop-slowly`, it
/// exits only once there is a file `go-on`.
const SCRIPT: &str = r#"
touch data/rows uploads/rows; n=$(wc -l <data/rows); behind=$((n - $(wc -l <uploads/rows)))
read -r now _ </proc/uptime; echo "start $MESH_NODE $n $now $behind" >>"$here/writes"
[ $behind = 0 ] || echo $n >>uploads/rows
trap 'mark signalled; [ ! -e "$here/stop-slowly" ] || await go-on; exit 0' TERM
touch ready
while :; do
  n=$((n + 1)); echo $n >>data/rows; echo $n >>uploads/rows
  read -r now _ </proc/uptime; echo "row $MESH_NODE $n $now 0" >>"$here/writes"
  sleep 0.1
done"#;

#[derive(Clone, Copy, Debug)]
pub struct Write {
    pub is_start: bool,
    pub node: usize,
    /// For a start, the last row that it found.
    pub row: u64,
    /// As by [`uptime`].
    pub at: f64,
}

/// In seconds. Unlike the time of day, a shell can read it to a hundredth.
pub fn uptime() -> f64 {
    std::fs::read_to_string("/proc/uptime").unwrap().split(' ').next().unwrap().parse().unwrap()
}

impl Mesh {
    /// Deploys the service `db`, as a container if the hosts have engines.
    pub fn deploy_writer(&self, version: &str, standby: Value, extra: Value) -> Finished {
        let (mut keys, has_engines) = (json!({}), !self.engines.is_empty());
        let root = if has_engines { "/" } else { "" };
        keys["volumes"] = json!([format!("data:{root}data"), format!("uploads:{root}uploads")]);
        overlay(&mut keys, extra);
        let db = match has_engines {
            true => self.container(
                version,
                &SCRIPT.replace("data/", "/data/").replace("uploads/", "/uploads/"),
                keys,
            ),
            false => self.service(version, SCRIPT, keys),
        };
        let volume = json!({"x-mesh": {"standby": standby}});
        let file = json!({"services": {"db": db}, "volumes": {"data": volume, "uploads": volume}});
        self.dir.write("compose.yaml", file.to_string());
        self.run("deploy compose.yaml")
    }

    /// Has `command`, which is `run` or `exec`, record the time in a loop.
    pub fn spawn_heartbeat(&self, command: &str) -> Running {
        let here = self.dir.path("").display().to_string();
        let beat = format!("cut -d' ' -f1 /proc/uptime >>{here}/{command}.beats");
        let script = format!("(while :; do {beat}; sleep 0.1; done >/dev/null 2>&1 &); sleep 600");
        let mut command = self.dir.command(&format!("{command} db -- sh -c"));
        Running::start(command.arg(script).env("MESHNODE_SOCKET", self.socket(self.via)))
    }

    /// As by [`uptime`].
    pub fn last_heartbeat(&self, command: &str) -> Option<f64> {
        self.dir.read(&format!("{command}.beats")).lines().last()?.parse().ok()
    }

    /// Checks that there was one writer at a time, and that each found the volumes of one instant.
    pub fn writes(&self) -> Vec<Write> {
        let (text, mut writer) = (self.dir.read("writes"), None);
        let whole_lines = text.split_inclusive('\n').filter_map(|it| it.strip_suffix('\n'));
        let parse = |line: &str| {
            let [event, node, row, at, behind] = Vec::from_iter(line.split(' '))[..] else {
                panic!("{line}")
            };
            assert!(["0", "1"].contains(&behind), "the volumes are not of one instant: {line}");
            let (is_start, node) = (event == "start", number(&node.into()));
            writer = if is_start { Some(node) } else { writer };
            assert_eq!(writer, Some(node), "two nodes are writing: {line}");
            Write { is_start, node, row: row.parse().unwrap(), at: at.parse().unwrap() }
        };
        whole_lines.map(parse).collect()
    }

    /// For each start but the first, the seconds of rows that it did not find.
    pub fn losses(&self) -> Vec<f64> {
        let (mut rows, mut losses) = (BTreeMap::new(), Vec::new());
        for Write { is_start, row, at, .. } in self.writes().into_iter().skip(1) {
            if is_start {
                assert!(row > 0 || rows.is_empty(), "a task started on an empty volume");
                let lost = Vec::from_iter(rows.split_off(&(row + 1)).into_values());
                // A lost row counts as the pause that follows it, so that no loss comes to 0.
                losses.push(lost.last().map_or(0.0, |last: &f64| last - lost[0] + 0.1));
            } else {
                rows.insert(row, at);
            }
        }
        losses
    }

    /// The next row that some node other than `not_on` writes.
    #[track_caller]
    pub fn next_row(&self, not_on: Option<usize>) -> Write {
        let since = uptime();
        let is_next = |it: &Write| !it.is_start && it.at > since && Some(it.node) != not_on;
        eventually("a row is written", || self.writes().into_iter().find(is_next))
    }

    /// Waits until just `copies` standbys have a copy with a new row. Returns the home, and them.
    #[track_caller]
    pub fn until_copied(&self, copies: usize) -> (usize, Vec<usize>) {
        let (row, mut standbys) = (self.next_row(None), Vec::new());
        until("the standby copies are recent", || {
            let asked_at = uptime();
            standbys = self.volume("app_data")["standbys"].as_array().unwrap().clone();
            let is_recent = |it: &Value| {
                it["age_seconds"].as_f64().is_some_and(|age| asked_at - age - 1.0 > row.at)
            };
            standbys.len() == copies && standbys.iter().all(is_recent)
        });
        (row.node, standbys.iter().map(|it| number(&it["node"])).collect())
    }
}
