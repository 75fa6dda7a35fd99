//! Building with the `docker` command.

use std::{path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use mesh_compose::{Build, BuildSecret};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    net::unix::pipe,
    process::Command,
};

use crate::request::{Request, check_keys};

const MAX_LINE_BYTES: u64 = 16 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tool {
    Buildx,
    /// Up to version 20.10, `docker build` uses BuildKit without a plugin.
    BuiltIn,
}

impl Tool {
    /// From the output of `docker --version`.
    pub fn built_into(version: &str) -> Option<Self> {
        let major: u32 =
            version.strip_prefix("Docker version ")?.split('.').next()?.parse().ok()?;
        (major < 23).then_some(Self::BuiltIn)
    }

    pub async fn build(
        self,
        request: &Request<'_>,
        platform: Option<&str>,
        tag: &str,
        log: &dyn Fn(&str),
    ) -> Result<()> {
        let (build, mut command) = (request.build, Command::new("docker"));
        match self {
            // An attestation contains a timestamp, which would make every build a new image.
            Self::Buildx => command
                .args(["buildx", "build", "--load"])
                .env("BUILDX_NO_DEFAULT_ATTESTATIONS", "1"),
            Self::BuiltIn => {
                let unsupported =
                    ["additional_contexts", "entitlements", "no_cache_filter", "cache_to"];
                check_keys(build, "this version of Docker", &unsupported, log)?;
                command.arg("build").env("DOCKER_BUILDKIT", "1")
            }
        };
        let inline = tempfile::tempdir()?;
        let dockerfile = match (&build.dockerfile_inline, &build.dockerfile) {
            (Some(text), _) => {
                std::fs::write(inline.path().join("Dockerfile"), text)?;
                Some(inline.path().join("Dockerfile"))
            }
            (None, Some(path)) if Build::is_url(&build.context) => Some(path.into()),
            (None, path) => path.as_ref().map(|it| Path::new(&build.context).join(it)),
        };
        if let Some(path) = dockerfile {
            command.arg("--file").arg(path);
        }
        command.args(self.flags(request)).args(platform.map(|it| format!("--platform={it}")));
        for (number, (id, secret)) in build.secrets.iter().enumerate() {
            let source = match secret {
                BuildSecret::File(path) => format!("src={}", path.display()),
                BuildSecret::Value(value) => {
                    command.env(format!("MESHNODE_BUILD_SECRET_{number}"), value);
                    format!("env=MESHNODE_BUILD_SECRET_{number}")
                }
            };
            command.arg(format!(
                "--secret={},{}",
                csv_field(&format!("id={id}")),
                csv_field(&source)
            ));
        }
        command.env_remove("DOCKER_DEFAULT_PLATFORM").args([
            "--progress=plain",
            "--tag",
            tag,
            "--",
            &build.context,
        ]);
        run(command, log).await
    }

    /// Each value is joined to its flag, so that no value can be mistaken for a flag.
    fn flags(self, request: &Request) -> Vec<String> {
        let build = request.build;
        let pair = |(name, value): (&String, &String)| format!("{name}={value}");
        let context = |(name, value): (&String, &String)| match value
            .strip_prefix("service:")
            .and_then(|it| request.bases.get(it))
        {
            Some(image) => format!("{name}=docker-image://{image}"),
            None => pair((name, value)),
        };
        let lists: [(&str, Vec<String>); _] = [
            ("target", Vec::from_iter(build.target.clone())),
            ("network", Vec::from_iter(build.network.clone())),
            ("shm-size", Vec::from_iter(build.shm_size.map(|it| it.to_string()))),
            ("build-arg", build.args.iter().map(pair).collect()),
            ("label", build.labels.iter().map(pair).collect()),
            ("build-context", build.additional_contexts.iter().map(context).collect()),
            ("add-host", build.extra_hosts.iter().map(|it| it.replacen('=', ":", 1)).collect()),
            ("ssh", build.ssh.clone()),
            ("ulimit", build.ulimits.clone()),
            ("allow", build.entitlements.clone()),
            ("cache-from", build.cache_from.clone()),
            ("cache-to", if self == Self::Buildx { build.cache_to.clone() } else { Vec::new() }),
            ("no-cache-filter", build.no_cache_filter.clone()),
        ];
        let lists = lists
            .into_iter()
            .flat_map(|(flag, values)| values.into_iter().map(move |it| format!("--{flag}={it}")));
        let switches = [("--no-cache", build.no_cache), ("--pull", build.pull)];
        lists
            .chain(switches.into_iter().filter(|(_, is_on)| *is_on).map(|(flag, _)| flag.into()))
            .collect()
    }
}

fn csv_field(text: &str) -> String {
    format!("\"{}\"", text.replace('"', "\"\""))
}

async fn run(mut command: Command, log: &dyn Fn(&str)) -> Result<()> {
    let (reader, writer) = std::io::pipe()?;
    command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer).kill_on_drop(true);
    let mut child = command.spawn().context("cannot run `docker`")?;
    // `command` holds the pipe's write end open.
    drop(command);
    let (mut output, mut line) =
        (BufReader::new(pipe::Receiver::from_owned_fd(reader.into())?), Vec::new());
    while (&mut output).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await? > 0 {
        log(String::from_utf8_lossy(&line).trim_end());
        line.clear();
    }
    ensure!(child.wait().await?.success(), "the builder failed; its output is above");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_old_docker_has_buildkit_built_in() {
        assert_eq!(
            Tool::built_into("Docker version 20.10.24+dfsg1, build 297e128"),
            Some(Tool::BuiltIn)
        );
        assert_eq!(Tool::built_into("Docker version 28.5.2, build ecc6942"), None);
        assert_eq!(Tool::built_into("podman version 5.8.0"), None);
    }
}
