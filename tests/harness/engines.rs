//! A real container engine on each test host, and a real registry.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    process::{Child, Command, Stdio},
};

use serde_json::{Value, json};

use super::{Finished, Mesh, Network, Running, journal::overlay, until};

/// Debian's `busybox-static`, under this name on every host.
pub const BUSYBOX: &str = "busybox:test";
/// On host 0. Its one account is `me`.
pub const REGISTRY: &str = "10.99.0.1:5000";
/// However it is aligned, its base64 has characters that differ in the URL-safe kind.
const PASSWORD: &str = "secret~~~???>>>";

/// Where the packages of a newer engine than the installed one are unpacked, if that is to be used.
fn other_engine() -> Option<String> {
    std::env::var("ENGINE_ROOT").ok()
}

fn search_path() -> String {
    let first = other_engine().map(|it| format!("{it}/usr/sbin:{it}/usr/bin:")).unwrap_or_default();
    format!("{first}/usr/sbin:/usr/bin:/sbin:/bin")
}

impl Mesh {
    /// `nodes` nodes, each on a test host with an engine of its own. It needs root.
    pub fn with_engines(nodes: usize, flags: &str) -> Self {
        let mut mesh = Self::engines_alone(nodes);
        mesh.populate(nodes, flags);
        mesh
    }

    /// The hosts and their engines, with no node yet.
    pub fn engines_alone(nodes: usize) -> Self {
        Self::engines_on(Network::new(nodes), nodes)
    }

    /// The same with one more host, which has no engine.
    pub fn with_engines_and_a_visitor(nodes: usize) -> Self {
        Self::engines_on(Network::new(nodes + 1), nodes)
    }

    fn engines_on(network: Network, nodes: usize) -> Self {
        let mut mesh = Self::empty(Some(network));
        let mut config = json!({"insecure-registries": [REGISTRY]});
        if let Some(root) = other_engine() {
            // That store is the default of a new installation since version 29.
            config["features"] =
                json!({"containerd-snapshotter": std::env::var("CLASSIC_STORE").is_err()});
            mesh.dir.shell(&format!(
                "mkdir .docker; ln -s {root}/usr/libexec/docker/cli-plugins .docker"
            ));
        }
        mesh.dir.write("engine.json", config.to_string());
        for host in 0..nodes {
            mesh.engines.push(mesh.spawn_engine(host));
            if super::slowness() > 1 {
                mesh.await_engine(host);
            }
        }
        let root = mesh.dir.path("busybox");
        ["bin", "tmp", "etc"].iter().for_each(|it| fs::create_dir_all(root.join(it)).unwrap());
        fs::copy("/bin/busybox", root.join("bin/busybox")).unwrap();
        let programs =
            Running::start(Command::new("/bin/busybox").arg("--list")).finish().ok().stdout;
        programs.lines().for_each(|name| _ = symlink("busybox", root.join("bin").join(name)));
        for host in 0..nodes {
            mesh.await_engine(host);
            mesh.import(host, "busybox", BUSYBOX, &[]);
        }
        mesh
    }

    /// Makes every engine a manager of one swarm.
    pub fn form_swarm(&self, flags: &str) {
        let first = Network::address(0);
        self.docker(0, &format!("swarm init --advertise-addr {first} {flags}")).ok();
        let token = self.docker(0, "swarm join-token -q manager").ok().stdout;
        for host in 1..self.engines.len() {
            self.docker(host, &format!("swarm join --token {} {first}", token.trim())).ok();
        }
    }

    pub fn engine_socket(&self, host: usize) -> String {
        format!("unix://{}", self.dir.path(&format!("e{host}/socket")).display())
    }

    /// A server on `host` that ends with the test, with its log in `NAME.log`.
    pub fn serve(&self, host: usize, name: &str, script: &str) -> Child {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.dir.path(&format!("{name}.log")))
            .unwrap();
        let mut command = self.on_host(host, script);
        command.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap()
    }

    pub fn on_host(&self, host: usize, script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-ec", script]).current_dir(self.dir.path(""));
        command.env("PATH", search_path()).env("DIR", self.dir.path(""));
        self.network().on(host, &command)
    }

    /// A `meshnode` command, for a user of `host` who has its engine and Docker's tools.
    pub fn as_user_of(&self, host: usize, mut command: Command) -> Command {
        command.env("PATH", search_path()).env("DOCKER_HOST", self.engine_socket(host));
        self.network().on(host, &command)
    }

    pub fn run_on(&self, host: usize, arguments: &str) -> Finished {
        let mut command = self.dir.command(arguments);
        command.env("MESHNODE_SOCKET", self.socket(self.via));
        Running::start(&mut self.as_user_of(host, command)).finish()
    }

    /// The bytes that have come to `host` from the others.
    pub fn received(&self, host: usize) -> u64 {
        let links: Value =
            serde_json::from_str(&self.shell(host, "ip -s -j link show wire").ok().stdout).unwrap();
        links[0]["stats64"]["rx"]["bytes"].as_u64().unwrap()
    }

    /// The bytes in a node's store of images.
    pub fn stored(&self, node: usize) -> u64 {
        let files = fs::read_dir(self.dir.path(&format!("n{node}/layers"))).unwrap();
        files.filter_map(|it| Some(it.ok()?.metadata().ok()?.len())).sum()
    }

    pub fn shell(&self, host: usize, script: &str) -> Finished {
        Running::start(&mut self.on_host(host, script)).finish()
    }

    fn spawn_engine(&self, host: usize) -> Child {
        // With mounts of its own, which go when it does.
        let script = format!(
            "e=${{DIR}}e{host}; mkdir -p $e
            exec unshare --mount dockerd --config-file engine.json --log-level error \\
                --data-root $e/data --exec-root $e/run --pidfile $e/pid --host unix://$e/socket"
        );
        self.serve(host, &format!("engine{host}"), &script)
    }

    fn await_engine(&mut self, host: usize) {
        until("the engine answers", || {
            // It gives its containerd 15 s to start, however busy the machine is.
            if self.engines[host].try_wait().unwrap().is_some() {
                self.engines[host] = self.spawn_engine(host);
            }
            self.dir.path(&format!("e{host}/socket")).exists()
                && self.docker(host, "version").status == Some(0)
        });
    }

    pub fn engine_pid(&self, host: usize) -> i32 {
        self.engines[host].id() as i32
    }

    /// Once it has been told to end.
    pub fn restart_engine(&mut self, host: usize) {
        self.engines[host].wait().unwrap();
        self.engines[host] = self.spawn_engine(host);
        self.await_engine(host);
    }

    /// `arguments` are for a shell. The login is the one that `meshnode` commands find too.
    pub fn docker(&self, host: usize, arguments: &str) -> Finished {
        self.shell(
            host,
            &format!("docker --config .docker --host {} {arguments}", self.engine_socket(host)),
        )
    }

    /// Makes an image of `directory`, with Dockerfile instructions.
    pub fn import(&self, host: usize, directory: &str, image: &str, instructions: &[&str]) {
        let changes: String = instructions.iter().map(|it| format!("--change '{it}' ")).collect();
        let socket = self.engine_socket(host);
        self.shell(
            host,
            &format!("tar -C {directory} -c . | docker --host {socket} import {changes} - {image}"),
        )
        .ok();
    }

    /// The ids of the containers that run on `host`.
    pub fn containers(&self, host: usize) -> Vec<String> {
        let mut ids: Vec<_> =
            self.docker(host, "ps -q").ok().stdout.lines().map(String::from).collect();
        ids.sort();
        ids
    }

    pub fn start_registry(&mut self) {
        let config = json!({
            "version": "0.1",
            "log": {"level": "error", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": self.dir.path("registry")}},
            "http": {"addr": REGISTRY},
            "auth": {"htpasswd": {"realm": "test", "path": self.dir.path("accounts")}},
        });
        self.dir.write("registry.yaml", config.to_string());
        let script = &format!(
            "htpasswd -Bbc accounts me '{PASSWORD}'; exec docker-registry serve registry.yaml"
        );
        self.engines.push(self.serve(0, "registry", script));
        until("the registry takes a login", || {
            self.docker(0, &format!("login -u me -p '{PASSWORD}' {REGISTRY}")).status == Some(0)
        });
    }

    /// As [`Self::service`], in a container. The journal's pids are of no use then.
    pub fn container(&self, version: &str, prelude: &str, extra: Value) -> Value {
        let here = self.dir.path("");
        let journal =
            json!({"type": "bind", "source": here, "target": here, "x-mesh": {"shared": true}});
        let mut service =
            self.service(version, prelude, json!({"image": BUSYBOX, "runtime": null}));
        overlay(&mut service, extra);
        let mut volumes = service["volumes"].as_array().cloned().unwrap_or_default();
        volumes.push(journal);
        service["volumes"] = volumes.into();
        service
    }

    /// Deploys the one container service `web`.
    pub fn deploy_container(&self, version: &str, prelude: &str, extra: &Value) -> Finished {
        self.compose(json!({"web": self.container(version, prelude, extra.clone())}));
        self.run("deploy compose.yaml")
    }

    /// Through the engines where they still answer, so that they take their cgroups with them.
    pub(super) fn remove_containers(&mut self) {
        for host in 0..self.engines.len() {
            let docker = format!("timeout 20 docker --host {}", self.engine_socket(host));
            super::signal(self.engine_pid(host), nix::sys::signal::Signal::SIGCONT);
            if self.dir.path(&format!("e{host}")).exists() {
                let _ = self
                    .on_host(host, &format!("{docker} ps -aq | xargs -r {docker} rm -f"))
                    .output();
            }
        }
        self.dir.kill_all("");
        self.engines.iter_mut().for_each(|engine| _ = engine.wait());
    }
}
