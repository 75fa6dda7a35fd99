//! `backup` and `freeze_timeout`, in the `x-mesh` of a volume or of a mount.

use mesh_core::model::{BackupPolicy, Retention, Schedule};

use crate::{
    error::Result,
    fields::Fields,
    yaml::{Node, Value},
};

/// Leaves `policy` as it is unless `fields` has one of the keys. Returns the last key's value.
pub(super) fn read<'a>(
    fields: &mut Fields<'a>,
    policy: &mut BackupPolicy,
) -> Result<Option<&'a Node>> {
    let timeout = fields.get("freeze_timeout", |node| {
        policy.freeze_timeout = node.duration()?;
        policy.check().map(|()| node).map_err(|why| node.error(why))
    })?;
    let backup = fields.get("backup", |node| read_backup(node, policy).map(|()| node))?;
    Ok(backup.or(timeout))
}

fn read_backup(node: &Node, policy: &mut BackupPolicy) -> Result<()> {
    if !matches!(node.value, Value::Map(_)) {
        let expected = |_| node.expected("true, false, or keys such as `schedule`");
        return node.boolean().map(|it| policy.enabled = it).map_err(expected);
    }
    policy.enabled = true;
    node.fields(|fields| {
        fields.set("schedule", &mut policy.schedule, |node| {
            let schedule = Schedule::new(node.text()?);
            schedule.check().map(|()| Some(schedule.cron)).map_err(|why| node.error(why))
        })?;
        fields.get("keep", |node| {
            policy.keep = node.fields(retention)?;
            policy.check().map_err(|why| node.error(why))
        })?;
        fields.set("verify", &mut policy.verify, Node::words)?;
        fields.set("allow_empty", &mut policy.allow_empty, Node::boolean)
    })
}

fn retention(fields: &mut Fields) -> Result<Retention> {
    let mut keep = Retention::default();
    fields.set("within", &mut keep.within, Node::duration)?;
    let Retention { last, hourly, daily, weekly, monthly, yearly, .. } = &mut keep;
    let keys = ["last", "hourly", "daily", "weekly", "monthly", "yearly"];
    for (key, count) in keys.into_iter().zip([last, hourly, daily, weekly, monthly, yearly]) {
        fields.set(key, count, Node::count)?;
    }
    Ok(keep)
}
