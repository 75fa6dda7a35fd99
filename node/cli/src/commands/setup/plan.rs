//! From what the hosts have to what `setup` changes on each. A finished host needs no change.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use mesh_core::{ids::check_name, model::VXLAN_PORT, text};

use super::facts::{Facts, Mesh};

/// What the user has asked for.
#[derive(Default)]
pub struct Choices {
    /// The SHA-256 of the binary to install, in hex.
    pub program: String,
    pub network: Option<IpNet>,
    pub installs_docker: bool,
    pub opens_firewall: bool,
}

#[derive(Debug, PartialEq)]
pub struct HostPlan {
    pub name: String,
    pub address: SocketAddr,
    pub role: Role,
    pub installs_program: bool,
    /// Also for a member that was started by hand, after its start by `setup` had failed.
    pub enables_service: bool,
    /// The command that installs them, and the packages.
    pub packages: Option<(&'static str, Vec<&'static str>)>,
    /// Commands that let the other nodes through its firewall.
    pub firewall_rules: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    /// It runs a node of the mesh already.
    Member,
    Founder,
    Joiner,
}

const APT: &str = "export DEBIAN_FRONTEND=noninteractive; apt-get update -qq; \
                   apt-get -o DPkg::Lock::Timeout=300 install -y -qq --no-install-recommends";
// restic is not in every such distribution's own repositories, and `doctor` says if it is missing.
const DNF: &str = "dnf install -y -q --setopt=strict=0";

/// `mesh` is the one to join, if there is one. The error lists every obstacle.
pub fn plan(
    hosts: &[Facts],
    mesh: Option<&Mesh>,
    choices: &Choices,
) -> Result<Vec<HostPlan>, Vec<String>> {
    let (mut plans, mut obstacles) = (Vec::new(), Vec::new());
    for (index, host) in hosts.iter().enumerate() {
        let role = if mesh.is_none() && index == 0 { Role::Founder } else { Role::Joiner };
        let twin = hosts[..index].iter().find(|it| it.get("boot_id") == host.get("boot_id"));
        let planned = match twin {
            Some(twin) => Err(format!("it is the same host as {}; name it once", twin.label)),
            None => plan_host(host, role, hosts, mesh, choices),
        };
        match planned {
            Ok(plan) => plans.push(plan),
            Err(why) => obstacles.push(format!("{}: {why}", host.label)),
        }
    }
    if !obstacles.is_empty() {
        return Err(obstacles);
    }
    let planned = plans.iter().map(|it| it.address.ip());
    let all = BTreeSet::from_iter(
        planned.chain(mesh.into_iter().flat_map(addresses_of).map(|it| it.ip())),
    );
    let has_news = plans.iter().any(|it| it.role != Role::Member);
    for (plan, host) in plans.iter_mut().zip(hosts).filter(|_| choices.opens_firewall && has_news) {
        plan.firewall_rules =
            firewall_rules(host, all.iter().filter(|it| **it != plan.address.ip()));
    }
    Ok(plans)
}

pub fn addresses_of(mesh: &Mesh) -> impl Iterator<Item = SocketAddr> {
    mesh.nodes.iter().filter(|it| it.state == "alive").filter_map(|it| it.address.parse().ok())
}

fn plan_host(
    host: &Facts,
    role: Role,
    all: &[Facts],
    mesh: Option<&Mesh>,
    choices: &Choices,
) -> Result<HostPlan, String> {
    let (packages, firewall_rules) = (packages(host, choices)?, Vec::new());
    if let Some((_, node)) = host.membership() {
        if mesh.is_some_and(|it| it.nodes.iter().all(|it| it.id != node.id)) {
            return Err("its node belongs to another mesh; leave it out, or name that mesh's \
                        context, or a new one, with --context"
                .into());
        }
        let (name, role) = (node.name, Role::Member);
        let address = node.address.parse().map_err(|_| "its node gives no address")?;
        return Ok(HostPlan {
            name,
            address,
            role,
            installs_program: false,
            enables_service: host.has("failed-start"),
            packages,
            firewall_rules,
        });
    }
    // Only a running node can say which mesh it is of, and it would not join another.
    if host.has("store") {
        return Err(format!(
            "it has a node that is not running; run `systemctl start meshnode` there, or delete {} \
             with its volumes to make it a new node",
            host.get("data_directory").unwrap_or("its data directory")
        ));
    }
    if !host.has("systemd") {
        return Err(
            "it does not run systemd; copy the binary there, and run `meshnode start`".into()
        );
    }
    let address = SocketAddr::new(address(host, all, mesh, choices.network)?, VXLAN_PORT);
    let installs_program = host.get("program") != Some(&choices.program);
    Ok(HostPlan {
        name: name(host, address, all, mesh)?,
        address,
        role,
        installs_program,
        enables_service: true,
        packages,
        firewall_rules,
    })
}

pub fn lacks_engine(host: &Facts) -> bool {
    !host.has("dockerd") && !host.has("podman")
}

fn packages(
    host: &Facts,
    choices: &Choices,
) -> Result<Option<(&'static str, Vec<&'static str>)>, String> {
    let (command, names) = match host.has("dnf") && !host.has("apt-get") {
        true => (DNF, ["nftables", "iproute", "restic", "moby-engine"]),
        false => (APT, ["nftables", "iproute2", "restic", "docker.io"]),
    };
    let wants_docker = choices.installs_docker && lacks_engine(host);
    let missing = [!host.has("nft"), !host.has("ss"), !host.has("restic"), wants_docker];
    let names = Vec::from_iter(names.into_iter().zip(missing).filter(|it| it.1).map(|it| it.0));
    match &names[..] {
        [] => Ok(None),
        _ if host.has("apt-get") || host.has("dnf") => Ok(Some((command, names))),
        ["restic"] => Ok(None),
        _ => Err(format!("it has neither apt nor dnf; install {} there", text::list(names))),
    }
}

/// Its host name, unless that is taken, as on hosts that were made from one image.
fn name(
    host: &Facts,
    address: SocketAddr,
    all: &[Facts],
    mesh: Option<&Mesh>,
) -> Result<String, String> {
    let short = |it: &Facts| Some(it.get("hostname")?.split('.').next()?.to_owned());
    let is_unique =
        |name: &String| all.iter().filter(|it| short(it).as_ref() == Some(name)).count() == 1;
    let candidates =
        short(host).filter(is_unique).into_iter().chain([host.ssh_name.replace(['.', ':'], "-")]);
    // A host that was wiped takes its old name, and can then take over from its old node.
    let nodes =
        || mesh.iter().flat_map(|it| &it.nodes).filter(|it| it.address != address.to_string());
    let is_free =
        |name: &String| check_name("node", name).is_ok() && nodes().all(|it| it.name != *name);
    { candidates }.find(is_free).ok_or("another node has its name; change its host name".into())
}

/// An address on a subnet that all the nodes share, a private one first. Otherwise the one that
/// `ssh` has reached.
fn address(
    host: &Facts,
    all: &[Facts],
    mesh: Option<&Mesh>,
    network: Option<IpNet>,
) -> Result<IpAddr, String> {
    if let Some(network) = network {
        let found = host.addresses().map(|it| it.addr()).find(|it| network.contains(it));
        return found.ok_or(format!("it has no address in {network}; choose another --network"));
    }
    let members = Vec::from_iter(mesh.into_iter().flat_map(addresses_of).map(|it| it.ip()));
    let others = || all.iter().filter(|it| it.label != host.label);
    let is_shared = |own: &IpNet| {
        let is_neighbour = |it: IpAddr| own.contains(&it) && it != own.addr();
        match members.is_empty() {
            true => {
                others().count() > 0
                    && others().all(|it| it.addresses().any(|it| is_neighbour(it.addr())))
            }
            false => members.iter().any(|it| is_neighbour(*it)),
        }
    };
    let is_private = |it: &IpAddr| matches!(it, IpAddr::V4(it) if it.is_private());
    let shared = host.addresses().filter(is_shared).map(|it| it.addr()).filter(IpAddr::is_ipv4);
    let best = shared.min_by_key(|it| (!is_private(it), Some(*it) != host.ssh_address));
    let reached = host.ssh_address.filter(|it| !it.is_loopback());
    let any = || host.addresses().map(|it| it.addr()).min_by_key(IpAddr::is_ipv6);
    best.or(reached.filter(IpAddr::is_ipv4))
        .or_else(any)
        .or(reached)
        .ok_or("it has no address that other hosts could reach".into())
}

/// Tasks' ports are among those that nodes need, so this trusts each node's whole address.
pub fn firewall_rules<'a>(host: &Facts, peers: impl Iterator<Item = &'a IpAddr>) -> Vec<String> {
    let rules = |peer| match host.get("firewall") {
        Some("ufw") => vec![format!("ufw allow from {peer}")],
        Some("firewalld") => ["", " --permanent"]
            .map(|it| format!("firewall-cmd{it} --zone=trusted --add-source={peer}"))
            .into(),
        _ => Vec::new(),
    };
    peers.flat_map(rules).collect()
}

impl HostPlan {
    pub fn changes(&self) -> Vec<String> {
        let Self { name, address, .. } = self;
        let packages =
            self.packages.iter().map(|(_, it)| format!("install the packages {}", it.join(", ")));
        let program =
            self.installs_program.then(|| "install /usr/bin/meshnode and its systemd units".into());
        let rules = self.firewall_rules.iter().map(|it| format!("run `{it}`"));
        let start = match self.role {
            Role::Member => None,
            Role::Founder => Some("found a new mesh"),
            Role::Joiner => Some("join the mesh"),
        };
        let start =
            start.map(|it| format!("edit /etc/default/meshnode, and {it} as {name}, at {address}"));
        let enable = self.enables_service.then(|| "enable the service".into());
        packages.chain(program).chain(rules).chain(start).chain(enable).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn host(number: u8, more: &str) -> Facts {
        let printed = format!(
            "Welcome!\n{more}\nhostname=debian\nboot_id={number}\nhas=systemd\nhas=apt-get\n\
             has=ss\naddress=203.0.113.{number}/24\naddress=10.0.0.{number}/24"
        );
        Facts::new(
            format!("ssh://h{number}"),
            format!("h{number}.example"),
            Some([203, 0, 113, number].into()),
            &printed,
        )
    }

    #[test]
    fn hosts_meet_on_their_private_network_under_names_of_their_own() {
        let hosts = [host(1, "hostname=db.example"), host(2, ""), host(3, "")];
        let plans = plan(&hosts, None, &Choices::default()).unwrap();
        let summary = Vec::from_iter(
            plans.iter().map(|it| format!("{} {} {:?}", it.name, it.address, it.role)),
        );
        let expected = [
            "db 10.0.0.1:7421 Founder",
            "h2-example 10.0.0.2:7421 Joiner",
            "h3-example 10.0.0.3:7421 Joiner",
        ];
        assert_eq!(summary, expected);

        let public = Choices { network: "203.0.113.0/24".parse().ok(), ..Choices::default() };
        assert_eq!(plan(&hosts, None, &public).unwrap()[0].address.to_string(), "203.0.113.1:7421");
    }

    #[test]
    fn docker_and_the_firewall_are_left_alone_unless_asked_for() {
        let hosts = [host(1, "firewall=ufw"), host(2, "has=dockerd")];
        let changes = |choices| {
            Vec::from_iter(
                plan(&hosts, None, &choices).unwrap().iter().map(|it| it.changes().join("; ")),
            )
        };
        assert!(
            changes(Choices::default())
                .iter()
                .all(|it| !it.contains("docker") && !it.contains("ufw"))
        );
        let asked =
            changes(Choices { installs_docker: true, opens_firewall: true, ..Choices::default() });
        assert!(
            asked[0].contains("restic, docker.io") && asked[0].contains("ufw allow from 10.0.0.2")
        );
        assert!(!asked[1].contains("docker") && !asked[1].contains("ufw"));
    }

    #[test]
    fn every_obstacle_is_listed_at_once() {
        let bare = Facts::new("ssh://bare".into(), "bare".into(), None, "has=apt-get");
        let obstacles = plan(
            &[host(1, ""), bare, host(1, ""), host(2, "has=store")],
            None,
            &Choices::default(),
        )
        .unwrap_err();
        assert!(obstacles[0].contains("not run systemd") && obstacles[1].contains("same host"));
        assert!(obstacles[2].contains("a node that is not running"));
    }
}
