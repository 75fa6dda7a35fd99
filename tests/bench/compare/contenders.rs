//! How each orchestrator is started and given the work.

use std::{fs, path::PathBuf, process::Child};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::{
    harness::{BUSYBOX, Finished, Mesh, Network, Running, eventually, overlay, signal, until},
    script,
};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Meshnode,
    /// With `raw_exec`, each host both server and client.
    Nomad,
    /// It runs only containers: here on the host's network, with each host a manager.
    Swarm,
}

pub struct Cluster {
    kind: Kind,
    tuned: bool,
    pub hosts: Mesh,
    agents: Vec<Child>,
}

impl Cluster {
    /// `tuned` has it give a silent host up after a second, or as near as it can.
    pub fn form(kind: Kind, tuned: bool) -> Self {
        let hosts = match kind {
            Kind::Meshnode => Mesh::on_hosts(3, if tuned { "--failure-timeout 1s" } else { "" }),
            Kind::Nomad => Mesh::empty(Some(Network::new(3))),
            Kind::Swarm => Mesh::engines_alone(3),
        };
        fs::create_dir(hosts.dir.path("marks")).unwrap();
        let mut cluster = Self { kind, tuned, hosts, agents: Vec::new() };
        match kind {
            Kind::Meshnode => {}
            Kind::Nomad => cluster.form_nomad(tuned),
            // A node is down after three missed heartbeats. Each is moved by up to half a second,
            // so with a shorter one, healthy nodes go down too.
            Kind::Swarm => {
                cluster.hosts.form_swarm(if tuned { "--dispatcher-heartbeat 1s" } else { "" })
            }
        }
        cluster
    }

    fn form_nomad(&mut self, tuned: bool) {
        let all: Vec<_> = (0..3).map(Network::address).collect();
        for (host, address) in all.iter().enumerate() {
            // By default it calls an update server, Consul and the clouds' metadata addresses.
            let mut config = json!({
                "name": format!("n{host}"),
                "data_dir": self.hosts.dir.path(&format!("n{host}")),
                "bind_addr": address,
                "log_level": "error", "disable_update_check": true,
                "consul": {
                    "auto_advertise": false,
                    "server_auto_join": false,
                    "client_auto_join": false,
                },
                "server": {
                    "enabled": true,
                    "bootstrap_expect": 3,
                    "server_join": {"retry_join": all, "retry_interval": "1s"},
                },
                "client": {
                    "enabled": true,
                    "servers": all,
                    "network_interface": "wire",
                    "cpu_total_compute": 10_000,
                    "options": {
                        "fingerprint.denylist":
                            "env_aws,env_gce,env_azure,env_digitalocean,consul,vault",
                        "driver.allowlist": "raw_exec",
                    },
                },
                "plugin": {"raw_exec": {"config": {"enabled": true}}},
            });
            if tuned {
                let timers = json!({
                    "min_heartbeat_ttl": "500ms",
                    "heartbeat_grace": "500ms",
                    "failover_heartbeat_ttl": "1s",
                });
                overlay(&mut config["server"], timers);
            }
            self.hosts.dir.write(&format!("nomad{host}.json"), config.to_string());
            let script = format!("exec {} agent -config ${{DIR}}nomad{host}.json", nomad_program());
            self.agents.push(self.hosts.serve(host, &format!("nomad{host}"), &script));
        }
        until("Nomad's clients are ready", || {
            self.nomad("node status").finish().stdout.matches("ready").count() == 3
        });
    }

    fn nomad(&self, arguments: &str) -> Running {
        let script = format!(
            "NOMAD_ADDR=http://{}:4646 exec {} {arguments}",
            Network::address(0),
            nomad_program()
        );
        Running::start(&mut self.hosts.on_host(0, &script))
    }

    pub fn marks(&self, version: &str) -> PathBuf {
        self.hosts.dir.path("marks").join(version)
    }

    /// As the tasks on `host` give it.
    pub fn name(&self, host: usize) -> String {
        match self.kind {
            Kind::Swarm => {
                self.hosts.docker(host, "info -f {{.Swarm.NodeID}}").ok().stdout.trim().into()
            }
            _ => format!("n{host}"),
        }
    }

    /// Three at a time. `at_once` drops the wait for a task to prove itself.
    pub fn submit(&self, version: &str, replicas: usize, at_once: bool) -> Running {
        let (marks, mut update) =
            (self.marks(version).display().to_string(), json!({"parallelism": 3}));
        if at_once {
            update["monitor"] = json!("0s");
        }
        let mut web = json!({
            "command": ["sh", "-c", script(&marks, "$$MESH_NODE")],
            "deploy": {"replicas": replicas, "update_config": update},
        });
        match self.kind {
            Kind::Meshnode => {
                web["runtime"] = json!("process");
                self.hosts.compose(json!({"web": web}));
                self.hosts.spawn("deploy compose.yaml --detach")
            }
            Kind::Nomad => {
                self.hosts.dir.write("job.json", nomad_job(&marks, replicas, at_once).to_string());
                self.nomad("job run -detach -json job.json")
            }
            Kind::Swarm => {
                let directory = self.hosts.dir.path("marks").display().to_string();
                // As a container's first process, `sleep` would ignore its stop signal.
                let boxed = json!({
                    "image": BUSYBOX,
                    "init": true,
                    "networks": ["host"],
                    "volumes": [format!("{directory}:{directory}")],
                    "environment": {"MESH_NODE": "{{.Node.ID}}"},
                });
                overlay(&mut web, boxed);
                if self.tuned {
                    // It waits this out for a dead node's tasks too.
                    web["deploy"]["restart_policy"] = json!({"delay": "0s"});
                }
                let file = json!({
                    "version": "3.8",
                    "services": {"web": web},
                    "networks": {"host": {"external": true}},
                });
                self.hosts.dir.write("compose.yaml", file.to_string());
                let script = format!(
                    "exec docker -H {} stack deploy --resolve-image never -c compose.yaml app",
                    self.hosts.engine_socket(0)
                );
                Running::start(&mut self.hosts.on_host(0, &script))
            }
        }
    }

    pub fn remove(&self) {
        let removal: Finished = match self.kind {
            Kind::Meshnode => self.hosts.run("rm web"),
            Kind::Nomad => self.nomad("job stop -purge -detach web").finish(),
            Kind::Swarm => self.hosts.docker(0, "stack rm app"),
        };
        removal.ok();
        until("the tasks are gone", || {
            (0..3).all(|host| self.hosts.network().processes(host) == self.overhead(host))
        });
    }

    pub fn leader(&self) -> usize {
        let leads = |host: &usize| match self.kind {
            Kind::Meshnode => self.hosts.node(*host)["leader"] == true,
            Kind::Nomad => self
                .nomad("operator api /v1/status/leader")
                .finish()
                .stdout
                .contains(&Network::address(*host)),
            Kind::Swarm => self
                .hosts
                .docker(*host, "node inspect self -f {{.ManagerStatus.Leader}}")
                .stdout
                .contains("true"),
        };
        eventually("there is a leader", || (0..3).find(leads))
    }

    /// The processes on `host` that are not the tasks' own.
    pub fn overhead(&self, host: usize) -> Vec<i32> {
        let mut pids = self.hosts.network().processes(host);
        pids.retain(|pid| {
            fs::read_to_string(format!("/proc/{pid}/comm"))
                .is_ok_and(|name| !["sleep\n", "docker-init\n"].contains(&&*name))
        });
        pids
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // The hosts are this run's own, and so is all that runs on them.
        for how in [Signal::SIGSTOP, Signal::SIGKILL] {
            (0..3)
                .flat_map(|host| self.hosts.network().processes(host))
                .for_each(|pid| signal(pid, how));
        }
        self.agents.iter_mut().for_each(|agent| _ = agent.wait());
        // Nomad mounts two file systems for each task.
        self.hosts.dir.shell("findmnt -rno TARGET | grep \"^$PWD/n./alloc/\" | xargs -r umount");
    }
}

fn nomad_program() -> String {
    let found = std::env::split_paths(&std::env::var_os("PATH").unwrap())
        .map(|it| it.join("nomad"))
        .find(|it| it.exists());
    found.expect("nomad is not in PATH").display().to_string()
}

fn nomad_job(marks: &str, replicas: usize, at_once: bool) -> Value {
    let mut update = json!({"MaxParallel": 3});
    if at_once {
        overlay(&mut update, json!({"MinHealthyTime": 0, "HealthCheck": "task_states"}));
    }
    let config =
        json!({"command": "/bin/sh", "args": ["-c", script(marks, "${node.unique.name}")]});
    let task = json!({
        "Name": "web",
        "Driver": "raw_exec",
        "Config": config,
        "Resources": {"CPU": 20, "MemoryMB": 32},
    });
    let spread = json!([{"Attribute": "${node.unique.id}", "Weight": 100}]);
    let group = json!({
        "Name": "web",
        "Count": replicas,
        "Update": update,
        "Spreads": spread,
        "Tasks": [task],
    });
    json!({"Job": {"ID": "web", "Datacenters": ["*"], "TaskGroups": [group]}})
}
