//! Building a project's images in parallel.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bollard::Docker;
use futures::{StreamExt, TryStreamExt, stream};
use mesh_api::ImageNeeds;
use mesh_build::{Builder, Request, images_used_by};
use mesh_compose::{Build, Project};
use mesh_core::{model::platform_architecture, text};

use super::project::{Ids, builder_of, builders_of, dependencies, images};
use crate::{exit::invalid, output};

const BUILDS_AT_ONCE: usize = 8;

struct Plan<'a> {
    service: &'a str,
    build: &'a Build,
    name: String,
    /// By architecture.
    platforms: BTreeMap<String, String>,
    /// The services whose images this one is known to be built from.
    bases: BTreeSet<&'a str>,
    /// The services that it depends on, and so might be built from.
    dependencies: BTreeSet<&'a str>,
}

/// Returns each built service's image. The first failure ends the other builds.
pub async fn all(
    docker: &Docker,
    project: &Project,
    needs: &BTreeMap<String, ImageNeeds>,
) -> Result<BTreeMap<String, Ids>> {
    let mut built = BTreeMap::<String, Ids>::new();
    if project.builds.is_empty() {
        return Ok(built);
    }
    let builder = &Builder::on(docker.clone()).await?;
    let plans = plan(project, needs, &builder.architecture)?;
    let architectures = BTreeSet::from_iter(plans.iter().flat_map(|it| it.platforms.keys()));
    let mut architectures = Vec::from_iter(architectures);
    // Build the native architecture last, so that its images keep the plain names.
    architectures.sort_by_key(|it| **it == builder.architecture);
    for architecture in architectures {
        let mut waiting: Vec<_> =
            plans.iter().filter(|it| it.platforms.contains_key(architecture)).collect();
        while !waiting.is_empty() {
            let ready = take_ready(&mut waiting);
            let builds = stream::iter(ready).map(|plan| run(builder, plan, &plans, architecture));
            for (service, id) in
                builds.buffer_unordered(BUILDS_AT_ONCE).try_collect::<Vec<_>>().await?
            {
                built.entry(service).or_default().insert(architecture.clone(), id);
            }
        }
    }
    Ok(built)
}

/// Takes the builds that wait for no other. A cycle is broken at its weakest reason to wait.
fn take_ready<'a, 'b>(waiting: &mut Vec<&'a Plan<'b>>) -> Vec<&'a Plan<'b>> {
    let held_by = |plan: &Plan| {
        let others = || waiting.iter().filter(|it| it.service != plan.service);
        // An identical build runs after the first, so that the cache gives it the same image.
        let earlier = waiting.iter().take_while(|it| it.service != plan.service);
        [
            others().any(|it| plan.build.base_services().any(|base| base == it.service)),
            others().any(|it| plan.bases.contains(it.service)),
            others().any(|it| plan.dependencies.contains(it.service)),
            earlier.into_iter().any(|it| it.build == plan.build),
        ]
    };
    let reasons: BTreeMap<_, _> = waiting.iter().map(|it| (it.service, held_by(it))).collect();
    let least = reasons.values().min();
    waiting.extract_if(.., |it| reasons.get(it.service) == least).collect()
}

async fn run(
    builder: &Builder,
    plan: &Plan<'_>,
    plans: &[Plan<'_>],
    architecture: &str,
) -> Result<(String, String)> {
    let Plan { service, build, platforms, .. } = plan;
    // Each architecture needs its own name, or the next build would delete its image.
    let name_of = |plan: &Plan| match architecture == builder.architecture {
        true => plan.name.clone(),
        false => format!("{}-{architecture}", plan.name),
    };
    let bases = plans.iter().map(|it| (it.service, name_of(it))).collect();
    // A Dockerfile refers to its base by the plain name, whatever the architecture.
    let is_base =
        plans.iter().any(|it| it.bases.contains(service) || it.dependencies.contains(service));
    let mut build = Build::clone(build);
    build.tags.extend(is_base.then(|| plan.name.clone()));
    let request =
        Request { build: &build, name: &name_of(plan), platform: &platforms[architecture], bases };
    output::note(format_args!("{service}: building for {}", request.platform));
    let log = |line: &str| output::note(format_args!("{service} | {}", text::one_line(line)));
    let id = builder.build(&request, &log).await.map_err(|error| {
        let hint = match architecture == builder.architecture {
            true => String::new(),
            false => format!(
                " This machine is {}. If it cannot emulate {architecture}, set the service's \
                 `platform`, or build on a machine that is {architecture}.",
                builder.architecture
            ),
        };
        let platform = request.platform;
        invalid(format!(
            "cannot build {service} for {platform}: {error:#}. Nothing was changed.{hint}"
        ))
    })?;
    Ok(((*service).into(), id))
}

fn plan<'a>(
    project: &'a Project,
    needs: &BTreeMap<String, ImageNeeds>,
    own: &str,
) -> Result<Vec<Plan<'a>>> {
    let mut plans = Vec::new();
    for (spec, image) in images(project) {
        let Some((service, build)) = project.builds.get_key_value(&spec.name.name) else {
            continue;
        };
        let users = needs.iter().filter(|(user, _)| builder_of(project, user) == Some(service));
        let nodes = users.flat_map(|(_, it)| &it.architectures).map(String::as_str).collect();
        let allowed = image.platform.as_ref().map_or(&build.platforms[..], std::slice::from_ref);
        let platforms =
            platforms(allowed, nodes, own).map_err(|why| invalid(format!("{service}: {why}")))?;
        let used = images_used_by(build);
        let bases =
            used.iter().flat_map(|it| builders_of(project, it)).chain(build.base_services());
        plans.push(Plan {
            service,
            build,
            name: image.reference(),
            platforms,
            bases: bases.collect(),
            dependencies: dependencies(project, service),
        });
    }
    // A base is needed on every platform of the images built from it. Each pass goes one level.
    for at in (0..plans.len()).cycle().take(plans.len().pow(2)) {
        let (bases, wanted) = (plans[at].bases.clone(), plans[at].platforms.clone());
        for base in plans.iter_mut().filter(|it| bases.contains(it.service)) {
            base.platforms.extend(wanted.clone());
        }
    }
    Ok(plans)
}

/// The nodes' platforms that the file allows. With no node yet, the file's or else the builder's.
fn platforms<'a>(
    allowed: &[String],
    mut nodes: BTreeSet<&'a str>,
    own: &'a str,
) -> Result<BTreeMap<String, String>, String> {
    if allowed.is_empty() {
        nodes.extend(nodes.is_empty().then_some(own));
        return Ok(nodes.into_iter().map(|it| (it.into(), format!("linux/{it}"))).collect());
    }
    let by_architecture = allowed.iter().filter_map(|it| Some((platform_architecture(it)?, it)));
    let useful = by_architecture.filter(|(it, _)| nodes.is_empty() || nodes.contains(it));
    let platforms: BTreeMap<_, _> =
        useful.map(|(architecture, it)| (architecture.into(), it.clone())).collect();
    match platforms.is_empty() {
        true => Err(format!(
            "the image is built for {}, but the nodes that can run it are {}; change its \
             `platform` or `build.platforms`",
            text::list(allowed),
            text::list(nodes)
        )),
        false => Ok(platforms),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_base_is_built_before_what_is_built_from_it() {
        let directory = tempfile::tempdir().unwrap();
        let file = directory.path().join("compose.yaml");
        let services = "name: app\nservices:
          a: {build: {dockerfile_inline: FROM app-base}}
          b: {build: {dockerfile_inline: 'FROM $${X:-app-base}'}, depends_on: [db]}
          db: {image: db, depends_on: [base]}
          base: {build: {dockerfile_inline: FROM scratch}, depends_on: [twin]}
          twin: {build: {dockerfile_inline: FROM scratch}}";
        std::fs::write(&file, services).unwrap();
        let project = mesh_compose::load(&[file], &Default::default()).unwrap();
        let plans = super::plan(&project, &Default::default(), "amd64").unwrap();
        let mut waiting = plans.iter().collect();
        let rounds = [(); 3].map(|()| {
            Vec::from_iter(super::take_ready(&mut waiting).iter().map(|it| it.service)).join(" ")
        });
        assert_eq!(rounds, ["twin", "base", "a b"]);
    }

    #[test]
    fn it_is_built_for_the_nodes_that_the_file_allows() {
        let platforms = |allowed: &str, nodes: &str| {
            let allowed: Vec<_> = allowed.split_whitespace().map(String::from).collect();
            super::platforms(&allowed, nodes.split_whitespace().collect(), "arm64")
                .map(|it| Vec::from_iter(it.into_values()).join(" "))
        };
        assert_eq!(platforms("", "amd64").unwrap(), "linux/amd64");
        assert_eq!(platforms("", "amd64 arm").unwrap(), "linux/amd64 linux/arm");
        assert_eq!(platforms("", "").unwrap(), "linux/arm64");
        assert_eq!(platforms("linux/x86_64 linux/arm/v6", "arm").unwrap(), "linux/arm/v6");
        assert!(platforms("linux/arm64", "amd64").unwrap_err().contains("are amd64"));
    }
}
