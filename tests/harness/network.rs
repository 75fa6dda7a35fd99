//! Test hosts: network namespaces on a bridge that has no route out.

use std::{
    process::Command,
    sync::atomic::{AtomicU32, Ordering},
};

pub struct Network {
    /// The namespace of the bridge. Each host's has this name and its number.
    name: String,
    hosts: usize,
}

#[track_caller]
fn shell(script: &str) {
    let output = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
}

impl Network {
    pub fn new(hosts: usize) -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let name = format!("mesh-{}-{}", std::process::id(), NEXT.fetch_add(1, Ordering::Relaxed));
        let network = Self { name: name.clone(), hosts };
        shell(&format!("ip netns add {name}; ip -n {name} link add switch up type bridge"));
        for host in 0..hosts {
            shell(&format!(
                "ip netns add {name}-{host}
                ip -n {name} link add port{host} up master switch type veth peer name wire netns \
                {name}-{host}
                ip -n {name}-{host} address add {}/24 dev wire
                ip -n {name}-{host} link set wire up
                ip -n {name}-{host} link set lo up",
                Self::address(host)
            ));
        }
        network
    }

    pub fn address(host: usize) -> String {
        format!("10.99.0.{}", host + 1)
    }

    pub fn namespace(&self, host: usize) -> String {
        format!("{}-{host}", self.name)
    }

    /// `command`, to be run on `host`.
    pub fn on(&self, host: usize, command: &Command) -> Command {
        let mut entering = Command::new("nsenter");
        entering
            .arg(format!("--net=/run/netns/{}-{host}", self.name))
            .arg(command.get_program())
            .args(command.get_args());
        entering
            .env_clear()
            .envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        entering.current_dir(command.get_current_dir().unwrap());
        entering
    }

    /// Every process on `host`.
    #[allow(dead_code, reason = "only the benchmarks use it")]
    pub fn processes(&self, host: usize) -> Vec<i32> {
        let listed = Command::new("ip")
            .args(["netns", "pids", &format!("{}-{host}", self.name)])
            .output()
            .unwrap();
        String::from_utf8_lossy(&listed.stdout).lines().map(|pid| pid.parse().unwrap()).collect()
    }

    /// Nothing gets in or out, and nobody is told.
    pub fn cut(&self, host: usize) {
        shell(&format!("ip -n {} link set port{host} nomaster", self.name));
    }

    /// Drops this share of what comes to `host`, and nothing that it sends.
    pub fn drop_incoming(&self, host: usize, percent: u32) {
        let rule = format!("iifname wire numgen random mod 101 > {} drop", 100 - percent);
        let rule = if percent == 100 { "iifname wire drop" } else { &rule };
        self.nft(
            host,
            &format!(
                "table ip faults {{ chain input {{ type filter hook input priority \
            0; {rule}; }}; }}"
            ),
        );
    }

    /// The two lose each other, and still reach the rest.
    pub fn separate(&self, host: usize, other: usize) {
        let (chain, from) = ("type filter hook input priority 0", Self::address(other));
        self.nft(
            host,
            &format!("table ip faults {{ chain input {{ {chain}; ip saddr {from} drop; }}; }}"),
        );
    }

    pub fn heal(&self, host: usize) {
        shell(&format!("ip -n {} link set port{host} master switch", self.name));
        self.nft(host, "table ip faults; delete table ip faults");
    }

    fn nft(&self, host: usize, rules: &str) {
        shell(&format!("echo '{rules}' | nsenter --net=/run/netns/{}-{host} nft -f -", self.name));
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        for name in
            (0..self.hosts).map(|host| format!("{}-{host}", self.name)).chain([self.name.clone()])
        {
            let _ = Command::new("ip").args(["netns", "delete", &name]).output();
        }
    }
}
