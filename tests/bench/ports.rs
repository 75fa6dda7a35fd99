//! A published port beside HAProxy in TCP mode, in front of the same tasks.
//!
//! `cargo bench --bench ports`, with nginx, HAProxy and wrk installed.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{
    io::{Read, Write},
    net::TcpStream,
    process::Command,
};

use harness::{Mesh, Running, measure::mib, until};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use serde_json::json;

const RUNS: usize = 5;
/// Within what one address may have under a limit of 16,384 descriptors.
const IDLE_CONNECTIONS: usize = 3000;
const NGINX: &str = r#"echo "daemon off; pid nginx.pid; error_log stderr;
    events { worker_connections 8000; }
    http { access_log off; keepalive_requests 10000000;
        server { listen $$PORT backlog=4096; return 200 hello; } }" >nginx.conf
    exec nginx -e stderr -p $$PWD -c nginx.conf"#;

fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let mesh = Mesh::of(1);
    let web = json!({
        "command": ["sh", "-c", NGINX],
        "scale": 2,
        "ports": ["8080:80"],
        "healthcheck": {"test": "test -e nginx.pid"},
    });
    mesh.deploy("", "", &web).ok();
    let (ours, theirs) = (mesh.at(0, 8080), mesh.at(0, 8090));
    let servers: String = [1, 2]
        .map(|slot| {
            format!(
                "  server s{slot} 127.0.0.1:{}",
                mesh.exec(&format!("web.{slot}"), "echo $PORT").stdout
            )
        })
        .concat();
    let timeouts = "  timeout connect 5s\n  timeout client 1m\n  timeout server 1m";
    mesh.dir.write(
        "haproxy.cfg",
        format!("listen web\n  mode tcp\n{timeouts}\n  bind {theirs}\n{servers}"),
    );
    let _haproxy =
        Running::start(Command::new("haproxy").arg("-f").arg(mesh.dir.path("haproxy.cfg")));
    until("HAProxy listens", || TcpStream::connect(theirs).is_ok());

    let gateway = mesh.gateways(0)[0];
    let before = mib(gateway, "VmRSS:");
    let open = |_| {
        let mut stream = TcpStream::connect(ours).unwrap();
        stream.write_all(b"GET / HTTP/1.1\r\nHost: web\r\n\r\n").unwrap();
        assert!(stream.read(&mut [0; 1024]).unwrap() > 0);
        stream
    };
    let idle: Vec<_> = (0..IDLE_CONNECTIONS).map(open).collect();
    let after = mib(gateway, "VmRSS:");
    println!(
        "{} idle connections: the gateway grew by {:.1} MiB, to {after:.1}",
        idle.len(),
        after - before
    );
    drop(idle);

    for (kind, header) in
        [("kept alive", "Connection: keep-alive"), ("one a request", "Connection: close")]
    {
        let rate = |address| {
            let mut wrk = Command::new("wrk");
            wrk.args(["-t1", "-c64", "-d4s", "-H", header]).arg(format!("http://{address}/"));
            let report = Running::start(&mut wrk).finish().ok().stdout;
            assert!(!report.contains("errors") && !report.contains("Non-2xx"), "{report}");
            report
                .split("Requests/sec:")
                .nth(1)
                .unwrap()
                .split_whitespace()
                .next()
                .unwrap()
                .parse::<f64>()
                .unwrap()
        };
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..RUNS).map(|_| (rate(ours), rate(theirs))).unzip();
        let [ours, theirs] = [ours, theirs].map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            [rates[RUNS / 2], rates[0], rates[RUNS - 1]]
        });
        println!(
            "connections {kind}: meshnode {ours:.0?}, HAProxy {theirs:.0?} requests a second \
             (median, least, most): {:.0}%",
            100.0 * ours[0] / theirs[0]
        );
    }
}
