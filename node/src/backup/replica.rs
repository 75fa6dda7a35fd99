//! Waiting until a replica has every commit that was acknowledged before its backup began.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use mesh_core::{
    catalog::{Catalog, view::backups::Source},
    ids::SlotNo,
    model::{CopyState, Position, RecipeStep, Role, Service},
};
use mesh_wire::peer::Execute;
use tokio::time::{Instant, sleep};

use crate::agent::{Host, recipe::POSITION_TIMEOUT};

const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_PAUSE: Duration = Duration::from_millis(250);

/// Returns at once unless `set` is a replica's.
pub async fn await_catch_up(host: &Host, catalog: &Catalog, set: &[Source]) -> Result<()> {
    let users = set.iter().take(1).flat_map(|it| &it.users);
    for (service, slot) in users.filter_map(|(id, slot)| Some((catalog.services.get(id)?, *slot))) {
        let Some(replication) = service.replication.as_ref().filter(|it| it.primary != slot) else {
            continue;
        };
        let (name, deadline) = (service.slot_name(slot), Instant::now() + CATCH_UP_TIMEOUT);
        let primary = replication.serving().context("the service has no primary at the moment")?;
        let goal = position(host, service, primary).await?;
        loop {
            let own = position(host, service, slot).await?;
            if own.state == CopyState::Following
                && replication.timelines.is_current(own.term)
                && goal.offset.is_some_and(|it| own.offset >= Some(it))
            {
                break;
            }
            if Instant::now() > deadline {
                bail!("the replica {name} has not caught up with the primary; it is {}", own.state);
            }
            sleep(POLL_PAUSE).await;
        }
    }
    Ok(())
}

/// Reads it now. The last report may be seconds old.
async fn position(host: &Host, service: &Service, slot: SlotNo) -> Result<Position> {
    let reading = async {
        let mut tasks = service.tasks.values().filter(|it| it.slot == slot && it.is(Role::Primary));
        let (task, node) = tasks.find_map(|it| Some((it, it.node?))).context("it has no task")?;
        let recipe = service.template(task.revision).recipe.as_ref().context("it has no recipe")?;
        let (command, timeout) = (recipe.command(RecipeStep::Position), POSITION_TIMEOUT);
        let call = Execute { task: task.id, command, environment: [].into(), timeout };
        let output = host.net.call(node, call, timeout * 2).await?;
        output.and_then(|it| it.parse()).map_err(|why| anyhow!(why))
    };
    let name = service.slot_name(slot);
    reading.await.with_context(|| format!("cannot read the position of {name}"))
}
