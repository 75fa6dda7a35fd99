//! `x-mesh.replication`, and the defaults that come with it.

use mesh_core::{
    model::{MountSource, NamedVolume, Recipe, RecipeCommands, ServiceSpec},
    policy::FailureAction,
};

use crate::{
    error::Result,
    yaml::{Node, Value},
};

pub(super) fn read(node: &Node) -> Result<Recipe> {
    if !matches!(node.value, Value::Map(_)) {
        return match node.text() {
            Ok("postgres") => Ok(Recipe::Postgres),
            Ok("redis") => Ok(Recipe::Redis),
            _ => Err(node.expected("postgres, redis, or a map of your own commands")),
        };
    }
    let mut commands = RecipeCommands::default();
    let RecipeCommands { synchronous, start, position, fence, promote, follow, rejoin } =
        &mut commands;
    node.fields(|fields| {
        fields.set("synchronous", synchronous, Node::boolean)?;
        fields.set("start", start, Node::words)?;
        fields.set("position", position, Node::words)?;
        fields.set("fence", fence, Node::words)?;
        fields.set("promote", promote, Node::words)?;
        fields.set("follow", follow, Node::words)?;
        fields.set("rejoin", rejoin, Node::words)
    })?;
    Ok(Recipe::Custom(commands.into()))
}

/// Gives each slot its own node and its own volumes.
pub(super) fn complete(node: &Node, ServiceSpec { template, settings, .. }: &mut ServiceSpec) {
    let Some(recipe) = &*template.recipe else { return };
    if template.networking.targets().next().is_none() {
        template.networking.expose.extend(recipe.default_port());
    }
    template.placement.max_per_node.get_or_insert(1);
    // An aborted update would leave the service one copy short.
    if node.get("deploy").and_then(|it| it.get("update_config")?.get("failure_action")).is_none() {
        settings.update.failure_action = FailureAction::Rollback;
    }
    for mount in template.mounts.iter_mut().filter(|it| !it.read_only && !it.shared) {
        if let MountSource::Volume(volume) = &mut mount.source
            && volume.is_fixed()
        {
            let policy = settings.backups.remove(&volume.name);
            volume.name += NamedVolume::REPLICA;
            settings.backups.extend(policy.map(|it| (volume.name.clone(), it)));
        }
    }
}
