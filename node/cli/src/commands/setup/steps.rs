//! Carrying out one host's plan. Each step can be repeated.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use mesh_api::{Check, Token};

use super::{
    facts::Facts,
    plan::{HostPlan, Role},
    session::Session,
};
use crate::{output::say_line, program::Program};

/// Where the binary is tried, and checks the ports, before anything is installed.
const STAGED: &str = "/var/cache/meshnode-setup";

pub struct Target {
    pub session: Session,
    pub facts: Facts,
    pub plan: HostPlan,
}

impl Target {
    fn tell(&self, step: &str) {
        say_line(format_args!("{}: {step}", self.facts.label));
    }

    fn program(&self) -> &'static str {
        if self.plan.installs_program { STAGED } else { "/usr/bin/meshnode" }
    }

    /// Runs a command against its node.
    async fn ask_node(&self, command: &str) -> Result<String> {
        let directory = self.facts.get("data_directory").unwrap_or_default();
        let script = format!(r#"MESHNODE_DATA_DIR="$directory" meshnode --json {command}"#);
        self.session.run(&script, &[("directory", directory)]).await
    }

    pub async fn stage(&self, program: &Program) -> Result<()> {
        let digest = program.blob.digest.hex();
        let verify = format!("echo '{digest}  {STAGED}' | sha256sum --check --status");
        if !self.plan.installs_program {
            return Ok(());
        }
        if self.session.run(&verify, &[]).await.is_err() {
            self.tell("sending the binary");
            self.session.upload(&program.path, STAGED).await.context("cannot send the binary")?;
            self.session.run(&verify, &[]).await.context("the binary was damaged on its way")?;
        }
        let tried = self.session.run(&format!("chmod 700 {STAGED}; {STAGED} --version"), &[]).await;
        tried.map(drop).context("the binary does not run there; give one that does with --binary")
    }

    pub async fn open_firewall(&self) -> Result<()> {
        let script = format!("true\n{}", self.plan.firewall_rules.join("\n"));
        self.session.run(&script, &[]).await.map(drop).context("cannot change the firewall")
    }

    /// A running node has the ports itself. `doctor` checks it.
    pub fn checks_ports(&self) -> bool {
        self.plan.role != Role::Member
    }

    /// Describes each port that it cannot reach.
    pub async fn check_ports(&self, all: &[Target], members: &[SocketAddr]) -> Result<Vec<String>> {
        let own = self.plan.address.ip();
        let peers = all.iter().filter(|it| it.checks_ports()).map(|it| it.plan.address.ip());
        let peers = String::from_iter(peers.filter(|it| *it != own).map(|it| format!(" {it}")));
        let members = String::from_iter(members.iter().map(|it| format!(" --member {it}")));
        let script = format!("{} check-ports {own}{peers}{members}", self.program());
        let printed = self.session.run(&script, &[]).await.context("cannot check its ports")?;
        let blocked = printed.lines().filter(|it| it.starts_with("TCP ") || it.starts_with("UDP "));
        Ok(blocked.map(|it| format!("{} cannot reach {it}", self.facts.label)).collect())
    }

    pub async fn install(&self) -> Result<()> {
        if let Some((command, packages)) = &self.plan.packages {
            self.tell(&format!("installing {}", packages.join(", ")));
            let mut script = format!("{command} {}", packages.join(" "));
            if packages.iter().any(|it| ["docker.io", "moby-engine"].contains(it)) {
                script += "\nsystemctl enable --now --quiet docker.service";
            }
            self.session.run(&script, &[]).await.context("cannot install the packages")?;
        }
        if self.plan.role != Role::Member {
            let script = format!("{} install /usr/bin/meshnode; rm -f {STAGED}", self.program());
            self.session.run(&script, &[]).await.context("cannot install the binary")?;
        } else if self.plan.enables_service {
            self.enable().await?;
        }
        Ok(())
    }

    /// With no `seeds`, it founds a mesh.
    pub async fn start(&self, seeds: &[SocketAddr], token: &str) -> Result<()> {
        self.tell(if seeds.is_empty() { "founding the mesh" } else { "joining the mesh" });
        let HostPlan { name, address, .. } = &self.plan;
        let seeds = Vec::from_iter(seeds.iter().map(ToString::to_string)).join(",");
        let listen =
            if address.is_ipv6() { format!("\nMESHNODE_LISTEN={address}") } else { String::new() };
        let settings = format!(
            "MESHNODE_NAME={name}\nMESHNODE_ADVERTISE={address}\nMESHNODE_JOIN={seeds}{listen}"
        );
        let variables = [("settings", &*settings), ("token", token)];
        let started = self.session.run(include_str!("start.sh"), &variables).await;
        started.context("the node did not start")?;
        self.enable().await
    }

    /// Only once the node has started, or a host would try a wrong setting at every boot.
    async fn enable(&self) -> Result<()> {
        let script = "systemctl enable --quiet meshnode.service\nrm -f /var/lib/meshnode-setup";
        self.session.run(script, &[]).await.map(drop).context("cannot enable the service")
    }

    pub async fn token(&self) -> Result<String> {
        let token: Token =
            last_json(&self.ask_node("token").await.context("cannot get the join token")?)?;
        Ok(token.token)
    }

    pub async fn doctor(&self) -> Result<Vec<Check>> {
        last_json(&self.ask_node("request GET doctor").await.context("cannot run `doctor`")?)
    }
}

/// Skips anything that the login has printed before it.
fn last_json<T: serde::de::DeserializeOwned>(printed: &str) -> Result<T> {
    let mut starts = printed.match_indices(['[', '{']).map(|(at, _)| &printed[at..]);
    starts.find_map(|it| serde_json::from_str(it).ok()).context("cannot parse the node's answer")
}
