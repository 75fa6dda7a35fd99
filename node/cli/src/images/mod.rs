//! The images that a deploy uploads from the local engine: those that it builds, and those that
//! exist nowhere else.

mod build;
mod project;
mod send;

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result};
use bollard::Docker;
use mesh_api::{ImageNeeds, ImageQuestion, client::Client};
use mesh_build::local_engine;
use mesh_compose::Project;
use mesh_core::model::{Image, ImagePin, PullPolicy, ServiceSpec, image_architecture};
use project::{Ids, builder_of, images};
use send::Sender;

use crate::output;

/// A deploy that builds nothing must not depend on the local engine.
const OPTIONAL_ENGINE_TIMEOUT: Duration = Duration::from_secs(2);

/// Builds and uploads the images, and pins the services to them. A dry run skips the upload.
pub async fn provide(client: &Client, project: &mut Project, is_dry_run: bool) -> Result<()> {
    let (docker, mut present) = match project.builds.is_empty() {
        true if images(project).next().is_none() => return Ok(()),
        true => {
            let looking = async {
                let docker = local_engine().await.ok()?;
                let present = find(&docker, project).await;
                (!present.is_empty()).then_some((docker, present))
            };
            let Ok(Some(found)) = tokio::time::timeout(OPTIONAL_ENGINE_TIMEOUT, looking).await
            else {
                return Ok(());
            };
            found
        }
        false => {
            let docker = local_engine()
                .await
                .context("cannot build without a container engine on this machine")?;
            let present = find(&docker, project).await;
            (docker, present)
        }
    };
    let needs = match ask(client, project, &present).await {
        // Nothing has to be built, so carry on, and let the deploy report any real problem.
        Err(_) if project.builds.is_empty() => return Ok(()),
        needs => needs?,
    };
    let built = build::all(&docker, project, &needs).await?;
    let mut sender = Sender::new(client, &docker, is_dry_run)?;
    for (service, needs) in needs.iter().filter(|(_, it)| it.is_lacking) {
        let source = builder_of(project, service).and_then(|it| built.get(it));
        let as_before = || Some(with_other_architectures(present.remove(service)?, needs));
        let Some(ids) = source.cloned().or_else(as_before) else { continue };
        let spec = project.services.iter_mut().find(|it| it.name.name == *service);
        let Some(spec) = spec else { continue };
        let Some(container) = spec.template.container_mut() else { continue };
        let Image { name, pull, .. } = &container.image;
        if source.is_none() && *pull != PullPolicy::Never {
            // The registry may be down only briefly, and no node can run the local copy.
            if needs.architectures.iter().all(|it| !ids.contains_key(it)) {
                continue;
            }
            output::note(format_args!(
                "{name} was not found on any node or in a registry; using this machine's copy"
            ));
        }
        let stored = sender
            .send(name, ids, &needs.stored)
            .await
            .with_context(|| format!("cannot send {name} to the mesh"))?;
        container.image.pin = ImagePin::Stored(stored);
        // The image will not be pulled, so it needs no login.
        spec.logins.clear();
    }
    Ok(())
}

/// An engine keeps one architecture per name. If the mesh already runs that same image, keep the
/// other architectures that were built with it.
fn with_other_architectures(ids: Ids, needs: &ImageNeeds) -> Ids {
    let stored = Ids::from_iter(needs.stored.iter().map(|(key, it)| (key.clone(), it.id.clone())));
    if ids.iter().all(|(key, id)| stored.get(key) == Some(id)) { stored } else { ids }
}

/// By service, the images that the engine has.
async fn find(docker: &Docker, project: &Project) -> BTreeMap<String, Ids> {
    let (mut present, mut by_name) = (BTreeMap::new(), BTreeMap::new());
    for (spec, image) in images(project).filter(|(_, it)| !it.name.contains('@')) {
        if !by_name.contains_key(&image.name) {
            let found = docker.inspect_image(&image.reference()).await.ok();
            let ids = found.and_then(|it| {
                Some(Ids::from([(image_architecture(&it.architecture?).into(), it.id?)]))
            });
            by_name.insert(&image.name, ids);
        }
        present.extend(by_name[&image.name].clone().map(|ids| (spec.name.name.clone(), ids)));
    }
    present
}

async fn ask(
    client: &Client,
    project: &Project,
    present: &BTreeMap<String, Ids>,
) -> Result<BTreeMap<String, ImageNeeds>> {
    let question = |(spec, image): (&ServiceSpec, &Image)| {
        let is_built = !project.builds.is_empty() && builder_of(project, &spec.name.name).is_some();
        (is_built || present.contains_key(&spec.name.name)).then(|| ImageQuestion {
            service: spec.name.clone(),
            image: image.clone(),
            constraints: spec.template.placement.constraints.clone(),
            login: spec.logins.get(image.registry()).cloned(),
            is_built,
        })
    };
    let questions: Vec<_> = images(project).filter_map(question).collect();
    let answers: Vec<ImageNeeds> = client.post("images/needs", &questions).await?;
    Ok(questions.into_iter().map(|it| it.service.name).zip(answers).collect())
}

#[cfg(test)]
mod tests {
    use mesh_core::{ids::Digest, model::StoredImage};

    use super::*;

    #[test]
    fn the_other_architectures_stay_only_with_the_image_that_they_were_built_with() {
        let stored =
            |id: &str| (id.into(), StoredImage { manifest: Digest::of(b""), id: id.into() });
        let stored = ["amd64", "arm64"].map(stored).into();
        let needs = ImageNeeds { architectures: Default::default(), is_lacking: true, stored };
        let count =
            |id: &str| with_other_architectures([("amd64".into(), id.into())].into(), &needs).len();
        assert_eq!([count("amd64"), count("rebuilt")], [2, 1]);
    }
}
