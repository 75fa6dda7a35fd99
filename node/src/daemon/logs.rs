//! Answering other nodes' calls about this node's logs.

use std::{io, path::PathBuf};

use mesh_log::failed;
use mesh_os::{clock, data_dir::DataDir};
use mesh_wire::{
    log::{Cursor, FailedTask, Filter, LogId, Page},
    peer::{FindFailedTasks, SeekLog},
};
use tokio::task::spawn_blocking;

pub async fn read(
    data: &DataDir,
    log: LogId,
    from: Cursor,
    filter: Filter,
) -> Result<Page, String> {
    in_log(data, log, move |it| mesh_log::search(&it, from, &filter)).await
}

pub async fn seek(data: &DataDir, SeekLog { log, window }: SeekLog) -> Result<Cursor, String> {
    in_log(data, log, move |it| mesh_log::seek(&it, &window)).await
}

pub async fn find_failed(data: &DataDir, call: FindFailedTasks) -> Vec<FailedTask> {
    let data = data.clone();
    let mut all =
        spawn_blocking(move || failed::list(&data, clock::wall())).await.unwrap_or_default();
    all.retain(|it| {
        call.project.as_ref() == Some(&it.service.project)
            || call.names.iter().any(|name| it.answers_to(name))
    });
    all
}

async fn in_log<T: Send + 'static>(
    data: &DataDir,
    log: LogId,
    work: impl FnOnce(PathBuf) -> io::Result<T> + Send + 'static,
) -> Result<T, String> {
    let data = data.clone();
    let done = spawn_blocking(move || {
        work(match log {
            LogId::Task(task) => failed::log_directory(&data, task),
            LogId::Access(service) => data.access_log(service),
        })
    });
    done.await.map_err(|it| it.to_string())?.map_err(|it| it.to_string())
}
