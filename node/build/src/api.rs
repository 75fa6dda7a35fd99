//! Building through the engine's API, with its classic builder.

use anyhow::{Result, ensure};
use bollard::{Docker, body_try_stream, query_parameters::BuildImageOptions};
use futures::TryStreamExt;
use mesh_compose::Build;
use mesh_engine::explain;
use mesh_image::{TRANSFER_TIMEOUT, written_by};

use crate::{context::Context, request::check_keys};

/// bollard can send only one of `extra_hosts`.
const UNSUPPORTED: &[&str] = &[
    "additional_contexts",
    "entitlements",
    "no_cache_filter",
    "secrets",
    "ssh",
    "cache_to",
    "extra_hosts",
    "ulimits",
];

pub async fn build(
    docker: &Docker,
    build: &Build,
    platform: Option<&str>,
    tag: &str,
    log: &dyn Fn(&str),
) -> Result<()> {
    check_keys(build, "the engine's classic builder", UNSUPPORTED, log)?;
    let mut options = BuildImageOptions {
        t: Some(tag.into()),
        dockerfile: build.dockerfile.clone().unwrap_or("Dockerfile".into()),
        target: build.target.clone().unwrap_or_default(),
        platform: platform.unwrap_or_default().into(),
        buildargs: Some(build.args.clone().into_iter().collect()),
        labels: Some(build.labels.clone().into_iter().collect()),
        networkmode: build.network.clone(),
        extrahosts: build.extra_hosts.first().map(|it| it.replacen('=', ":", 1)),
        shmsize: build.shm_size.map(|it| it.try_into().unwrap_or(i32::MAX)),
        cachefrom: Some(build.cache_from.clone()).filter(|it| !it.is_empty()),
        nocache: build.no_cache,
        pull: build.pull.then(|| "true".into()),
        rm: true,
        forcerm: true,
        ..BuildImageOptions::default()
    };
    let mut archive = None;
    if Build::is_url(&build.context) {
        ensure!(
            build.dockerfile_inline.is_none(),
            "`dockerfile_inline` with a URL needs the `docker` command"
        );
        options.remote = Some(build.context.clone());
    } else {
        let context = Context::read(build)?;
        options.dockerfile = context.dockerfile.clone();
        archive = Some(body_try_stream(written_by(move |to| context.write(to))?));
    }
    let docker = docker.clone().with_timeout(TRANSFER_TIMEOUT);
    let body = archive.unwrap_or(bollard::body_full(Default::default()));
    let mut reports = std::pin::pin!(docker.build_image(options, None, Some(body)));
    while let Some(report) = reports.try_next().await.map_err(explain)? {
        let status =
            report.status.filter(|_| report.progress_detail.is_none_or(|it| it.current.is_none()));
        report.stream.or(status).iter().flat_map(|it| it.lines()).for_each(log);
    }
    Ok(())
}
