//! The last lines of the tasks that failed. They outlive the task's revision and its service, since
//! a rollback or a removal is often what comes before anybody looks.

use std::{
    cmp::Reverse,
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
    time::Duration,
};

use mesh_core::{codec, ids::TaskId, time::Timestamp};
use mesh_os::data_dir::DataDir;
use mesh_wire::log::{FailedTask, Window};

use crate::{seek, segment_path, segments};

const KEPT_FOR: Duration = Duration::from_secs(7 * 86_400);
const TASKS_KEPT: usize = 1000;
const LINES_KEPT: u32 = 200;
const BYTES_KEPT: usize = 64 << 10;
/// In a task's directory, and beside its kept lines.
const RECORD: &str = "failure";

fn kept_directory(data: &DataDir, task: TaskId) -> PathBuf {
    data.failed_tasks().join(task.to_string())
}

/// Where a task's log is, or else what is kept of it.
pub fn log_directory(data: &DataDir, task: TaskId) -> PathBuf {
    Some(data.task(task)).filter(|it| it.exists()).unwrap_or_else(|| kept_directory(data, task))
}

/// Call when a task fails.
pub fn mark(data: &DataDir, failed: &FailedTask) -> io::Result<()> {
    fs::write(data.task(failed.task).join(RECORD), codec::encode(failed))
}

/// Call before a task's directory is deleted. Returns whether it was marked.
pub fn keep(data: &DataDir, task: TaskId) -> io::Result<bool> {
    let (from, to) = (data.task(task), kept_directory(data, task));
    if !from.join(RECORD).exists() {
        return Ok(false);
    }
    fs::create_dir_all(&to)?;
    fs::write(segment_path(&to, 0), last_lines(&from)?)?;
    fs::rename(from.join(RECORD), to.join(RECORD)).map(|()| true)
}

fn last_lines(directory: &Path) -> io::Result<Vec<u8>> {
    let start = seek(directory, &Window { tail: Some(LINES_KEPT), ..Window::default() })?;
    let mut bytes = Vec::new();
    for segment in segments(directory).into_iter().filter(|it| *it >= start.segment) {
        let mut file = File::open(segment_path(directory, segment))?;
        file.seek(SeekFrom::Start(if segment == start.segment { start.offset } else { 0 }))?;
        file.read_to_end(&mut bytes)?;
    }
    let mut lines = bytes.split_inclusive(|byte| *byte == b'\n');
    let mut left = bytes.len();
    while left > BYTES_KEPT {
        left -= lines.next().map_or(left, <[u8]>::len);
    }
    Ok(bytes.split_off(bytes.len() - left))
}

/// Those whose lines are kept, the newest first.
pub fn list(data: &DataDir, now: Timestamp) -> Vec<FailedTask> {
    let entries = fs::read_dir(data.failed_tasks()).into_iter().flatten().flatten();
    let records =
        entries.filter_map(|it| codec::decode(&fs::read(it.path().join(RECORD)).ok()?).ok());
    let mut all = Vec::from_iter(records.filter(|it: &FailedTask| now.since(it.at) < KEPT_FOR));
    all.sort_by_key(|it| Reverse(it.at));
    all.truncate(TASKS_KEPT);
    all
}

/// Deletes what [`list`] leaves out. It must not run beside [`keep`].
pub fn prune(data: &DataDir, now: Timestamp) {
    let kept = Vec::from_iter(list(data, now).iter().map(|it| kept_directory(data, it.task)));
    let entries = fs::read_dir(data.failed_tasks()).into_iter().flatten().flatten();
    for path in entries.map(|it| it.path()).filter(|it| !kept.contains(it)) {
        let _ = fs::remove_dir_all(path);
    }
}

#[cfg(test)]
mod tests {
    use mesh_wire::log::Cursor;

    use super::*;

    #[test]
    fn the_end_of_a_failed_tasks_log_is_kept_for_a_week_within_its_bounds() {
        let root = tempfile::tempdir().unwrap();
        let data = DataDir::given_or_default(Some(root.path().into())).unwrap();
        let finish = |id: u64, width: usize, has_failed: bool| {
            let task = TaskId(id);
            fs::create_dir_all(data.task(task)).unwrap();
            for (segment, times) in [(3, 0..900), (4, 900..1000)] {
                let lines = String::from_iter(times.map(|at| format!("{at} o {at:width$}\n")));
                fs::write(segment_path(&data.task(task), segment), lines).unwrap();
            }
            let (service, at) = (Default::default(), Timestamp(id));
            let failed = FailedTask { task, service, slot: 1, revision: 1, at };
            has_failed.then(|| mark(&data, &failed).unwrap());
            assert_eq!(keep(&data, task).unwrap(), has_failed);
            fs::remove_dir_all(data.task(task)).unwrap();
        };
        let kept = |id| {
            let page = crate::read(&log_directory(&data, TaskId(id)), Cursor::default()).unwrap();
            page.lines.first().map(|it| it.at.0)
        };
        finish(1, 1, true);
        finish(2, 1017, true);
        finish(3, 1, false);
        assert_eq!([1, 2, 3].map(kept), [Some(800), Some(936), None]);
        prune(&data, Timestamp(1) + KEPT_FOR);
        assert_eq!([1, 2].map(kept), [None, Some(936)]);
    }
}
