//! `meshnode stop-tasks`: stopping a host's tasks gracefully, after its daemon has stopped.

use std::{path::PathBuf, time::Duration};

use anyhow::{Result, bail, ensure};
use mesh_gateway::control;
use mesh_keeper::client as keepers;
use mesh_os::data_dir::DataDir;

/// For the requests that it is passing on to other hosts.
const GATEWAY_GRACE: Duration = Duration::from_secs(5);

pub async fn stop_tasks(data_dir: Option<PathBuf>, socket: Option<PathBuf>) -> Result<()> {
    ensure!(
        data_dir.is_some() || socket.is_none(),
        "a stopped node has no socket; give its --data-dir instead"
    );
    let data = DataDir::given_or_default(data_dir)?;
    ensure!(
        data.tasks().is_dir(),
        "{} is not a node's data directory, or this user cannot read it; give one with --data-dir",
        data.path().display()
    );
    let gateway = control::connect(&data);
    // A daemon would start them again.
    let _lock = data.lock()?;
    mesh_os::this_program::allow_many_files();
    let left = keepers::stop_all(&data, None).await;
    // Last, so that the tasks' last answers get out.
    control::stop(gateway.or_else(|_| control::connect(&data)), GATEWAY_GRACE).await;
    crate::traffic::tunnel::stop_process(&data).await;
    match &left[..] {
        [] => Ok(()),
        all @ [(task, error), ..] => {
            bail!(
                "{} of the tasks may still be running, such as {task} ({error}); check that the \
                 container engine answers, and try again",
                all.len()
            )
        }
    }
}
