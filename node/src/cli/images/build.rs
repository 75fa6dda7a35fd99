//! Building a project's images, side by side.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use bollard::Docker;
use futures::{StreamExt, TryStreamExt, stream};
use mesh_api::{FailureKind, ImageNeeds};
use mesh_build::{Builder, Job};
use mesh_compose::{Build, Project};
use mesh_core::{model::platform_architecture, text};

use super::project::{Ids, builder_of, images};
use crate::cli::output;

const BUILDS_AT_ONCE: usize = 8;

struct Plan<'a> {
    service: &'a str,
    build: &'a Build,
    name: String,
    /// By architecture.
    platforms: BTreeMap<String, String>,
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
    for architecture in BTreeSet::from_iter(plans.iter().flat_map(|it| it.platforms.keys())) {
        let mut waiting: Vec<_> =
            plans.iter().filter(|it| it.platforms.contains_key(architecture)).collect();
        while !waiting.is_empty() {
            let unbuilt: BTreeSet<_> = waiting.iter().map(|it| it.service).collect();
            // A twin is built after the first, and so from the cache, and is the same image.
            let is_first = |plan: &Plan| {
                plans
                    .iter()
                    .find(|it| it.build == plan.build && unbuilt.contains(it.service))
                    .is_some_and(|it| it.service == plan.service)
            };
            let ready: Vec<_> = waiting
                .extract_if(.., |it| {
                    is_first(it) && it.build.base_services().all(|it| !unbuilt.contains(it))
                })
                .collect();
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

async fn run(
    builder: &Builder,
    plan: &Plan<'_>,
    plans: &[Plan<'_>],
    architecture: &str,
) -> Result<(String, String)> {
    let Plan { service, build, platforms, .. } = plan;
    // Each architecture needs a name, or its image would be deleted with the next that it is given.
    let name_of = |plan: &Plan| match architecture == builder.architecture {
        true => plan.name.clone(),
        false => format!("{}-{architecture}", plan.name),
    };
    let bases = plans.iter().map(|it| (it.service, name_of(it))).collect();
    let job = Job { build, name: &name_of(plan), platform: &platforms[architecture], bases };
    output::note(format_args!("{service}: building for {}", job.platform));
    let say = |line: &str| output::note(format_args!("{service} | {}", text::one_line(line)));
    let id = builder.build(&job, &say).await.map_err(|error| {
        let hint = match architecture == builder.architecture {
            true => String::new(),
            false => format!(
                " This machine is {}; if it cannot emulate {architecture}, set the service's `platform`, or build on such a machine.",
                builder.architecture
            ),
        };
        FailureKind::Invalid.because(format!("cannot build {service} for {}: {error:#}. Nothing was changed.{hint}", job.platform))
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
        let platforms = platforms(allowed, nodes, own)
            .map_err(|why| FailureKind::Invalid.because(format!("{service}: {why}")))?;
        plans.push(Plan { service, build, name: image.reference(), platforms });
    }
    // A base is needed for whatever is built from it. Each pass reaches one further down.
    for at in (0..plans.len()).cycle().take(plans.len().pow(2)) {
        let (build, wanted) = (plans[at].build, plans[at].platforms.clone());
        for base in
            plans.iter_mut().filter(|it| build.base_services().any(|base| base == it.service))
        {
            base.platforms.extend(wanted.clone());
        }
    }
    Ok(plans)
}

/// Those of the nodes, as far as the file allows them. With no such node yet, it is the file's or the builder's.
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
            "it is to be built for {}, and the nodes that may run it are {}; change its `platform` or `build.platforms`",
            text::list(allowed),
            text::list(nodes)
        )),
        false => Ok(platforms),
    }
}

#[cfg(test)]
mod tests {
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
