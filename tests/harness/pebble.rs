//! Pebble, the ACME server for tests, with a DNS server of its own.

use std::{net::IpAddr, process::Command};

use rcgen::{CertificateParams, KeyPair};
use serde_json::{Value, json};

use super::{Mesh, Network, Running, overlay, own_address, until};

pub struct Pebble<'a> {
    /// Runs a script where Pebble can be reached.
    shell: Box<dyn Fn(&str) -> Command + 'a>,
    address: String,
    server: Running,
    _names: Running,
}

pub struct PebbleOptions {
    pub program: String,
    pub config: Value,
    /// The DNS server that it asks, in place of its own.
    pub names: Option<String>,
}

impl Default for PebbleOptions {
    fn default() -> Self {
        Self { program: "pebble".into(), config: json!({}), names: None }
    }
}

impl Mesh {
    /// Writes `NAME.crt` and `NAME.key`, and returns the certificate.
    pub fn self_signed(&self, name: &str, host: &str, last_year: i32) -> String {
        let mut params = CertificateParams::new([host.into()]).unwrap();
        params.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        let key = KeyPair::generate().unwrap();
        let certificate = params.self_signed(&key).unwrap().pem();
        self.dir.write(&format!("{name}.crt"), &certificate);
        self.dir.write(&format!("{name}.key"), key.serialize_pem());
        certificate
    }
}

impl<'a> Pebble<'a> {
    /// On loopback. Every name resolves to `node`, and certificates last for `seconds`.
    pub fn start(mesh: &Mesh, node: usize, seconds: u32) -> Self {
        let config = json!({"certificateValidityPeriod": seconds});
        Self::start_with(mesh, node, PebbleOptions { config, ..PebbleOptions::default() })
    }

    pub fn start_with(mesh: &Mesh, node: usize, options: PebbleOptions) -> Self {
        let directory = mesh.dir.path("");
        let shell = move |script: &str| {
            let mut command = Command::new("sh");
            command.args(["-ec", script]).current_dir(&directory);
            command
        };
        let site = (mesh.at(node, 0).ip(), 8080);
        let pebble = Self::launch(mesh, Box::new(shell), own_address(), site, options);
        mesh.run(&format!("settings set acme-resolver {}:8053", pebble.address)).ok();
        mesh.run(&format!("settings set acme-directory {}", pebble.directory())).ok();
        pebble
    }

    /// On a test host. Every name resolves to the first host.
    pub fn on_host(mesh: &'a Mesh, host: usize) -> Self {
        let shell = Box::new(move |script: &str| mesh.on_host(host, script));
        let site = (Network::address(0).parse().unwrap(), 80);
        Self::launch(mesh, shell, Network::address(host), site, PebbleOptions::default())
    }

    fn launch(
        mesh: &Mesh,
        shell: Box<dyn Fn(&str) -> Command + 'a>,
        ip: String,
        (site, http_port): (IpAddr, u16),
        options: PebbleOptions,
    ) -> Self {
        mesh.dir.write("roots.pem", mesh.self_signed("pebble", &ip, 4000));
        let mut config = json!({"pebble": {
            "listenAddress": format!("{ip}:14000"),
            "managementListenAddress": format!("{ip}:15000"),
            "certificate": "pebble.crt", "privateKey": "pebble.key",
            "httpPort": http_port, "tlsPort": 8443, "certificateValidityPeriod": 90 * 86_400,
        }});
        overlay(&mut config["pebble"], options.config);
        let (program, names) = (options.program, options.names.unwrap_or(format!("{ip}:8053")));
        mesh.dir.write("pebble.json", config.to_string());
        let _names = Running::start(&mut shell(&format!(
            "exec pebble-challtestsrv -dns01={ip}:8053 -management={ip}:8055 \
             -http01= -https01= -tlsalpn01= -defaultIPv6= -defaultIPv4={site}"
        )));
        let server = Running::start(&mut shell(&format!(
            "export PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 PEBBLE_AUTHZREUSE=0
            exec {program} -config pebble.json -dnsserver {names}"
        )));
        for port in [8055, 14000, 15000] {
            let mut connect = shell(&format!("socat -u /dev/null TCP:{ip}:{port}"));
            until("Pebble listens", || connect.output().unwrap().status.success());
        }
        Self { shell, address: ip, server, _names }
    }

    pub fn directory(&self) -> String {
        format!("https://{}:14000/dir", self.address)
    }

    /// The certificate that signs those that it issues.
    pub fn root(&self) -> String {
        self.run(&format!("curl -fsS --cacert roots.pem https://{}:15000/roots/0", self.address))
    }

    /// Makes `host` resolve to `ip`.
    pub fn point(&self, host: &str, ip: &str) {
        for (path, body) in [
            ("clear-a", json!({"host": host})),
            ("add-a", json!({"host": host, "addresses": [ip]})),
        ] {
            self.run(&format!("curl -fsS -d '{body}' http://{}:8055/{path}", self.address));
        }
    }

    /// Where its DNS server takes changes.
    pub fn names_url(&self) -> String {
        format!("http://{}:8055", self.address)
    }

    pub fn manage(&self, path: &str, body: &Value) {
        let address = &self.address;
        self.run(&format!(
            "curl -fsS --cacert roots.pem -d '{body}' https://{address}:15000/{path}"
        ));
    }

    pub fn orders(&self) -> usize {
        self.logged("Added order")
    }

    pub fn logged(&self, text: &str) -> usize {
        self.server.printed()[0].matches(text).count()
    }

    fn run(&self, script: &str) -> String {
        Running::start(&mut (self.shell)(script)).finish().ok().stdout
    }
}
