//! A project's images, and which build produces each.

use std::collections::{BTreeMap, BTreeSet};

use mesh_compose::Project;
use mesh_core::model::{Image, ServiceSpec};

/// One image's IDs in the local engine, by architecture.
pub type Ids = BTreeMap<String, String>;

pub fn images(project: &Project) -> impl Iterator<Item = (&ServiceSpec, &Image)> {
    project.services.iter().filter_map(|it| Some((it, &it.template.container()?.image)))
}

/// The service that builds `service`'s image: itself, or another that builds the same name.
pub fn builder_of<'a>(project: &'a Project, service: &str) -> Option<&'a str> {
    let (_, own) = images(project).find(|(it, _)| it.name.name == service)?;
    builders_of(project, &own.name).into_iter().max_by_key(|it| *it == service)
}

/// The services whose builds make an image of that name.
pub fn builders_of<'a>(project: &'a Project, image: &str) -> Vec<&'a str> {
    let reference = |name: &str| {
        let name = name.trim_start_matches("docker.io/").trim_start_matches("library/");
        Image { name: name.into(), ..Image::default() }.reference()
    };
    let builders = images(project).filter(|(it, own)| {
        let names = project.builds.get(&it.name.name).map(|it| it.tags.iter().chain([&own.name]));
        names.into_iter().flatten().any(|it| reference(it) == reference(image))
    });
    builders.map(|(it, _)| it.name.name.as_str()).collect()
}

/// All that `service` depends on, directly or not.
pub fn dependencies<'a>(project: &'a Project, service: &'a str) -> BTreeSet<&'a str> {
    let (mut found, mut pending) = (BTreeSet::new(), vec![service]);
    while let Some(name) = pending.pop() {
        let needs =
            project.services.iter().filter(|it| it.name.name == name).flat_map(|it| &it.needs);
        let own =
            needs.filter(|(it, _)| it.project == project.name).map(|(it, _)| it.name.as_str());
        pending.extend(own.filter(|it| found.insert(*it)));
    }
    found
}
