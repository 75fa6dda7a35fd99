//! `standby`, in the `x-mesh` of a volume or of a mount.

use mesh_core::model::StandbyPolicy;

use crate::{
    error::Result,
    yaml::{Node, Value},
};

pub(super) fn read(node: &Node) -> Result<Option<StandbyPolicy>> {
    let mut policy = StandbyPolicy::default();
    if !matches!(node.value, Value::Map(_)) {
        let expected = |_| node.expected("true, false, or keys such as `max_loss`");
        return node.boolean().map(|it| it.then_some(policy)).map_err(expected);
    }
    node.fields(|fields| {
        fields.set("every", &mut policy.every, Node::duration)?;
        fields.set("max_loss", &mut policy.max_loss, |it| it.duration().map(Some))?;
        fields.set("copies", &mut policy.copies, Node::count)
    })?;
    policy.check().map(|()| Some(policy)).map_err(|why| node.error(why))
}
