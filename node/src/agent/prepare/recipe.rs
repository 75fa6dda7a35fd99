//! What a replicated task gets for its recipe: files, variables, and a wrapper around its command.

use std::{path::Path, sync::Arc};

use mesh_core::{
    agent::Assignment,
    model::{File, MountSource, RecipeStep, SCRIPT_VARIABLE, Template},
};

use crate::agent::recipe::script;

/// Adds the files, and the variables with paths. `home` is the task's directory.
pub fn with_files(mut assignment: Assignment, home: &Path) -> Assignment {
    let (Some(recipe), Some(duty)) = (&*assignment.template.recipe, &*assignment.duty) else {
        return assignment;
    };
    let files = [
        Some(("MESH_REPLICATION_PASSWORD_FILE", "password", duty.replication.password.as_str())),
        script(recipe).map(|text| (SCRIPT_VARIABLE, "recipe.sh", text)),
    ];
    let mut template = Template::clone(&assignment.template);
    let directory = if template.container().is_some() { "/run/meshnode" } else { ".meshnode" };
    for (variable, name, text) in files.into_iter().flatten() {
        let (target, content) = (format!("{directory}/{name}"), text.as_bytes().to_vec().into());
        template.environment.insert(variable.into(), home.join(&target).display().to_string());
        template.files.push(File { target, content, mode: 0o444, ..File::default() });
    }
    let volumes = template.mounts.iter().filter(
        |mount| matches!(&mount.source, MountSource::Volume(volume) if volume.is_per_slot()),
    );
    let paths = Vec::from_iter(volumes.map(|it| home.join(&it.target).display().to_string()));
    template.environment.insert("MESH_REPLICATION_VOLUMES".into(), paths.join("\n"));
    assignment.template = Arc::new(template);
    assignment
}

/// The variable that tells the recipe where its database listens. `actual` maps a process's ports.
pub fn port_variable(template: &Template, actual: impl Fn(u16) -> u16) -> Option<(String, String)> {
    let port = template.recipe.as_ref()?.port_in(template)?;
    Some(("MESH_REPLICATION_PORT".into(), actual(port).to_string()))
}

/// The words to put before the task's own command.
pub fn wrapper(template: &Template) -> Vec<String> {
    template.recipe.iter().flat_map(|it| it.command(RecipeStep::Start)).collect()
}
