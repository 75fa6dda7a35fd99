//! Deploying tasks that serve, and asking them.

use std::{
    io::{self, BufRead, BufReader, Write},
    net::{SocketAddr, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use serde_json::{Value, json};

use super::{Mesh, PATIENCE, Running, overlay};

static SERVER: LazyLock<PathBuf> =
    LazyLock::new(|| compile("server", include_str!("server_task.rs")));
static WEB: LazyLock<PathBuf> = LazyLock::new(|| compile("web", include_str!("web_task.rs")));

/// Here, as cargo builds no second program for a test.
fn compile(name: &str, source: &str) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let scratch = tempfile::tempdir_in(directory).unwrap();
    std::fs::write(scratch.path().join("main.rs"), source).unwrap();
    Running::start(Command::new("rustc").args(["--edition=2024", "main.rs"]).current_dir(&scratch))
        .finish()
        .ok();
    std::fs::rename(scratch.path().join("main"), directory.join(name)).unwrap();
    directory.join(name)
}

impl Mesh {
    /// A service that runs `server_task.rs`.
    pub fn server(&self, version: &str, extra: Value) -> Value {
        let mut service =
            self.service(version, "", json!({"command": [&*SERVER, version, self.dir.path("")]}));
        overlay(&mut service, extra);
        service
    }

    /// A service that runs `web_task.rs`.
    pub fn web(&self, version: &str, extra: Value) -> Value {
        let mut service =
            self.service(version, "", json!({"command": [&*WEB, version, self.dir.path("")]}));
        overlay(&mut service, extra);
        service
    }

    /// The same, with `rules` for plain HTTP and for port 80.
    pub fn site(&self, version: &str, mut rules: Value) -> Value {
        let each = rules.as_array_mut().unwrap().iter_mut();
        each.for_each(|it| overlay(it, json!({"tls": "off", "port": 80})));
        self.web(version, json!({"x-mesh": {"ingress": rules}}))
    }

    /// `ingress add`, straight through the API.
    pub fn add_host_like(&self, host: &str, like: &str) {
        let (body, mut answer) = (json!({"like": like}).to_string(), String::new());
        let mut stream = std::os::unix::net::UnixStream::connect(self.socket(self.via)).unwrap();
        let headers = format!("content-type: application/json\r\ncontent-length: {}", body.len());
        write!(stream, "POST /v1/ingress/{host} HTTP/1.0\r\n{headers}\r\n\r\n{body}").unwrap();
        io::Read::read_to_string(&mut stream, &mut answer).unwrap();
        assert!(answer.contains(" 200 OK"), "{answer}");
    }

    /// The state that `ls` shows for `PROJECT/SERVICE`.
    pub fn state(&self, service: &str) -> String {
        let name = |it: &Value| format!("{}/{}", it["project"], it["name"]).replace('"', "");
        let found = self.list("ls").into_iter().find(|it| name(it) == service);
        found.map_or("gone".into(), |it| it["state"].as_str().unwrap().into())
    }

    #[track_caller]
    pub fn until_state(&self, service: &str, state: &str) {
        super::until(&format!("{service} is {state}"), || self.state(service) == state);
    }

    /// A mesh whose ingress is on ports 8080 and 8443, and calls no authority.
    pub fn with_ingress(nodes: usize) -> Self {
        let mesh = Self::of(nodes);
        mesh.move_ingress();
        mesh
    }

    pub fn move_ingress(&self) {
        for setting in ["acme-directory off", "http-port 8080", "https-port 8443"] {
            self.run(&format!("settings set {setting}")).ok();
        }
    }

    /// The gateways of `node`, any that are retiring included.
    pub fn gateways(&self, node: usize) -> Vec<i32> {
        let name =
            |pid: &i32| std::fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        let all = self.dir.processes(&format!("n{node}")).into_iter();
        all.filter(|pid| name(pid).starts_with("meshnode-gate")).collect()
    }

    /// `port` at the loopback address of `node`, which no other test has.
    pub fn at(&self, node: usize, port: u16) -> SocketAddr {
        SocketAddr::new(self.address(node).parse::<SocketAddr>().unwrap().ip(), port)
    }
}

/// Sends a line on a new connection, and reads the answer.
pub fn request(address: SocketAddr, line: &str) -> io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(format!("{line}\n").as_bytes())?;
    BufReader::new(stream).lines().next().unwrap_or(Err(io::ErrorKind::UnexpectedEof.into()))
}

pub fn http(mut stream: impl io::Read + Write, method: &str, path: &str) -> (u16, String) {
    write!(stream, "{method} {path} HTTP/1.0\r\n\r\n").unwrap();
    let mut response = Vec::new();
    stream.read_to_end(&mut response).unwrap();
    let response = String::from_utf8_lossy(&response);
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
}
