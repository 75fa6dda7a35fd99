//! A project's images, and which build gives each.

use std::collections::BTreeMap;

use mesh_compose::Project;
use mesh_core::model::{Image, ServiceSpec};

/// The ids in the caller's engine of one image, by architecture.
pub type Ids = BTreeMap<String, String>;

pub fn images(project: &Project) -> impl Iterator<Item = (&ServiceSpec, &Image)> {
    project.services.iter().filter_map(|it| Some((it, &it.template.container()?.image)))
}

/// The service whose build gives `service` its image: itself, or another that makes one of that name.
pub fn builder_of<'a>(project: &'a Project, service: &str) -> Option<&'a str> {
    let (_, own) = images(project).find(|(it, _)| it.name.name == service)?;
    let is_own = |name: &String| {
        Image { name: name.clone(), ..Image::default() }.reference() == own.reference()
    };
    let builders = images(project).filter(|(it, image)| {
        let build = project.builds.get(&it.name.name);
        build.is_some_and(|it| it.tags.iter().chain([&image.name]).any(is_own))
    });
    builders.map(|(it, _)| it.name.name.as_str()).max_by_key(|it| *it == service)
}
