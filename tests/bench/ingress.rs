//! The ingress beside HAProxy, Traefik and Caddy, in front of the same two nginx tasks.
//!
//! `cargo bench --bench ingress`, with those four, wrk and h2load installed. Words after `--`
//! choose the proxies and the loads whose names have them. With `BASELINE` set to another build of
//! meshnode, it compares the two builds instead, which needs only nginx and wrk.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use std::{path::PathBuf, process::Command};

use harness::{measure::*, *};
use http_body_util::{BodyExt, Full};
use serde_json::{Value, json};

const RUNS: usize = 5;
const SECONDS: &str = "3";
const HOST: &str = "site.example";
const NGINX: &str = r#"echo "user $$(id -un); daemon off; pid nginx.pid; error_log stderr;
    events { worker_connections 8000; }
    http { access_log off; keepalive_requests 10000000;
        server { listen $$PORT backlog=4096; default_type text/html; open_file_cache max=1;
    location / { return 200 hello; }
    location /verify { add_header Remote-User ann; return 204; }
    location /page { alias $$PAGE; } } }" >nginx.conf
    exec nginx -e stderr -p $$PWD -c nginx.conf"#;

struct Proxy {
    name: &'static str,
    /// Its ports are 8080 for HTTP, and 8443 for HTTPS.
    ip: String,
    pid: i32,
}

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    is_tls: bool,
    is_kept: bool,
    is_http2: bool,
    /// Whether the rule asks a login service.
    has_login: bool,
    /// With one, the rule compresses a page of 16 KiB.
    encoding: Option<&'static str>,
}

const PLAIN: Load = Load {
    name: "plain-kept",
    is_tls: false,
    is_kept: true,
    is_http2: false,
    has_login: false,
    encoding: None,
};

const LOADS: [Load; 9] = [
    PLAIN,
    Load { name: "plain-new", is_kept: false, ..PLAIN },
    Load { name: "tls-kept", is_tls: true, ..PLAIN },
    Load { name: "tls-new", is_tls: true, is_kept: false, ..PLAIN },
    Load { name: "http2", is_tls: true, is_http2: true, ..PLAIN },
    Load { name: "login", has_login: true, ..PLAIN },
    Load { name: "compress-gzip", encoding: Some("gzip"), ..PLAIN },
    Load { name: "compress-br", encoding: Some("br"), ..PLAIN },
    Load { name: "compress-zstd", encoding: Some("zstd"), ..PLAIN },
];

impl Load {
    /// The host and the path.
    fn url(self) -> (&'static str, &'static str) {
        match self {
            Self { has_login: true, .. } => ("login.example", "/"),
            Self { encoding: Some(_), .. } => ("compress.example", "/page"),
            _ => ("plain.example", "/"),
        }
    }
}

struct Sample {
    rate: f64,
    p99_millis: f64,
    cpu_micros: f64,
}

fn main() {
    let (mesh, ours) = serve(this_build(), true);
    if let Some(program) = std::env::var_os("BASELINE") {
        return compare_builds([(mesh, ours), serve(program.into(), false)]);
    }
    let tasks = [1, 2].map(|slot| {
        format!("127.0.0.1:{}", mesh.exec(&format!("web.{slot}"), "printf $PORT").stdout)
    });
    let (others, _running): (Vec<_>, Vec<_>) =
        [haproxy, traefik, caddy].map(|it| start(&mesh, &tasks, it)).into_iter().unzip();
    let mut proxies: Vec<_> = [ours].into_iter().chain(others).collect();
    let words: Vec<_> = std::env::args().skip(1).filter(|it| !it.starts_with('-')).collect();
    let is_named = |name: &str| words.iter().any(|word| name.contains(word));
    if proxies.iter().any(|it| is_named(it.name)) {
        proxies.retain(|it| is_named(it.name) || it.name == "meshnode");
    }
    let chosen =
        |name| is_named(name) || !is_named("hosts") && !LOADS.iter().any(|it| is_named(it.name));
    let resident = || {
        Vec::from_iter(proxies.iter().map(|it| format!("{} {:.1}", it.name, mib(it.pid, "VmRSS:"))))
    };
    println!("MiB at rest: {}", resident().join(", "));
    for load in LOADS.into_iter().filter(|it| chosen(it.name)) {
        compare(&mesh, &proxies, load);
    }
    println!("MiB afterwards: {}", resident().join(", "));
    if chosen("hosts") {
        many_hosts(&mesh, &proxies[0]);
    }
}

fn serve(program: PathBuf, has_middlewares: bool) -> (Mesh, Proxy) {
    let mut mesh = Mesh::empty(None);
    mesh.dir.program = program;
    mesh.populate(1, "");
    mesh.move_ingress();
    let made = rcgen::generate_simple_self_signed([HOST.into()]).unwrap();
    let (cert, key) = (made.cert.pem(), made.signing_key.serialize_pem());
    for (name, text) in [("cert", &cert), ("key", &key), ("both", &format!("{cert}{key}"))] {
        mesh.dir.write(&format!("{name}.pem"), text);
        mesh.run(&format!("secret set {name} {name}.pem")).ok();
    }
    deploy(&mesh, has_middlewares);
    let (ip, pid) = (mesh.at(0, 0).ip().to_string(), mesh.gateways(0)[0]);
    (mesh, Proxy { name: "meshnode", ip, pid })
}

/// A difference of a few percent takes many rounds to show. Each build goes first in half of them.
fn compare_builds(builds: [(Mesh, Proxy); 2]) {
    let round = |number: usize| {
        let mut order = [0, 1];
        order.rotate_left(number % 2);
        let mut samples = order.map(|it| measure(&builds[it].0, &builds[it].1, PLAIN));
        samples.rotate_left(number % 2);
        samples
    };
    let rounds = Vec::from_iter((0..RUNS * 4).map(round));
    println!(
        "this build serves {} times as many requests, with {} times the CPU for each",
        summary(rounds.iter().map(|[own, other]| own.rate / other.rate)),
        summary(rounds.iter().map(|[own, other]| own.cpu_micros / other.cpu_micros)),
    );
}

fn deploy(mesh: &Mesh, has_middlewares: bool) {
    mesh.dir.write("page", &include_bytes!("../../docs/architecture.md")[..16 << 10]);
    let mut rules = json!([
        {"host": HOST, "port": 80, "tls": {"cert": "cert", "key": "key"}},
        {"host": "plain.example", "port": 80, "tls": "off"},
    ]);
    let login =
        json!({"service": "web", "port": 80, "path": "/verify", "headers": ["Remote-User"]});
    let middlewares = [
        json!({"host": "login.example", "port": 80, "tls": "off", "forward_auth": login}),
        json!({"host": "compress.example", "port": 80, "tls": "off", "compress": true}),
    ];
    rules.as_array_mut().unwrap().extend(middlewares.into_iter().filter(|_| has_middlewares));
    let web = json!({
        "environment": {"PAGE": mesh.dir.path("page")},
        "command": ["sh", "-c", NGINX],
        "scale": 2,
        "healthcheck": {"test": "test -e nginx.pid"},
        "x-mesh": {"ingress": rules},
    });
    mesh.deploy("", "", &web).ok();
}

/// In turns, so that whatever else slows the machine slows all alike.
fn compare(mesh: &Mesh, proxies: &[Proxy], load: Load) {
    let has_it =
        |it: &&Proxy| load.url() == PLAIN.url() || ["meshnode", "traefik"].contains(&it.name);
    let proxies = Vec::from_iter(proxies.iter().filter(has_it));
    let rounds: Vec<Vec<_>> =
        (0..RUNS).map(|_| proxies.iter().map(|it| measure(mesh, it, load)).collect()).collect();
    println!("{}:", load.name);
    for (index, proxy) in proxies.iter().enumerate() {
        let of = |figure: fn(&Sample) -> f64| summary(rounds.iter().map(|it| figure(&it[index])));
        println!(
            "  {:9} {} requests a second, p99 {} ms, {} µs of CPU each; \
             meshnode serves {} times as many",
            proxy.name,
            of(|it| it.rate),
            of(|it| it.p99_millis),
            of(|it| it.cpu_micros),
            summary(rounds.iter().map(|it| it[0].rate / it[index].rate)),
        );
        if let Some(encoding) = load.encoding {
            println!("  {:9} the page takes {} bytes", "", compressed_size(proxy, encoding));
        }
    }
}

fn compressed_size(proxy: &Proxy, encoding: &str) -> usize {
    let mut browser = Browser::at(format!("{}:8080", proxy.ip).parse().unwrap());
    let (headers, body) = ([("accept-encoding", encoding)], Full::default().boxed());
    let response = block_on(browser.send("GET", "compress.example/page", &headers, body)).unwrap();
    assert_eq!(response.headers()["content-encoding"], encoding);
    block_on(response.into_body().collect()).unwrap().to_bytes().len()
}

fn many_hosts(mesh: &Mesh, ours: &Proxy) {
    let rules = (0..1000)
        .map(|number| json!({"host": format!("h{number}.example"), "port": 80, "tls": "off"}));
    let many = mesh.web("", json!({"x-mesh": {"ingress": Value::from_iter(rules)}}));
    mesh.compose(json!({"many": many}));
    let (mut ratios, mut memory) = (Vec::new(), Vec::new());
    for _ in 0..RUNS * 2 {
        let few = measure(mesh, ours, PLAIN).rate;
        mesh.run("deploy compose.yaml").ok();
        ratios.push(measure(mesh, ours, PLAIN).rate / few);
        memory.push(mib(ours.pid, "VmRSS:"));
        mesh.run("rm many").ok();
    }
    println!(
        "with 1,000 more hosts: {} times the requests, in {} MiB",
        summary(ratios),
        summary(memory)
    );
    // It fails if any request does.
    let changes = std::thread::scope(|scope| {
        let load = scope.spawn(|| (0..3).for_each(|_| _ = measure(mesh, ours, PLAIN)));
        let change = || ["deploy compose.yaml", "rm many"].map(|it| mesh.run(it).ok()).len();
        std::iter::from_fn(|| (!load.is_finished()).then(change)).sum::<usize>()
    });
    println!("adding or removing them {changes} times under load failed no request");
}

fn measure(mesh: &Mesh, proxy: &Proxy, load: Load) -> Sample {
    let before = cpu_time(&[proxy.pid]);
    let (requests, rate, p99_millis) =
        if load.is_tls { h2load(mesh, proxy, load) } else { wrk(proxy, load) };
    Sample {
        rate,
        p99_millis,
        cpu_micros: (cpu_time(&[proxy.pid]) - before).as_secs_f64() * 1e6 / requests,
    }
}

fn word_after<'a>(report: &'a str, marker: &str) -> &'a str {
    report.split(marker).nth(1).and_then(|it| it.split_whitespace().next()).expect(report)
}

/// The requests, their rate, and the 99th percentile in milliseconds.
fn wrk(proxy: &Proxy, load: Load) -> (f64, f64, f64) {
    let mut wrk = Command::new("wrk");
    let (host, path) = load.url();
    wrk.args(["-t1", "-c64", "--latency", "-d", SECONDS, &format!("-HHost: {host}")]);
    wrk.args(load.encoding.map(|it| format!("-HAccept-Encoding: {it}")));
    wrk.args((!load.is_kept).then_some("-HConnection: close"))
        .arg(format!("http://{}:8080{path}", proxy.ip));
    let report = Running::start(&mut wrk).finish().ok().stdout;
    assert!(!report.contains("errors") && !report.contains("Non-2xx"), "{}: {report}", proxy.name);
    let requests =
        report.split(" requests in").next().unwrap().rsplit(' ').next().unwrap().parse().unwrap();
    let p99 = humantime::parse_duration(word_after(&report, " 99%")).unwrap().as_secs_f64() * 1e3;
    (requests, word_after(&report, "Requests/sec:").parse().unwrap(), p99)
}

/// For TLS, as wrk can name no host in a handshake but the one that it connects to.
fn h2load(mesh: &Mesh, proxy: &Proxy, load: Load) -> (f64, f64, f64) {
    let (mut h2load, log) = (Command::new("h2load"), mesh.dir.path("requests.tsv"));
    mesh.dir.write("requests.tsv", "");
    h2load
        .args(if load.is_http2 { ["-c8", "-m8"] } else { ["-c64", "--h1"] })
        // With a time for its end, it may hang over a connection that it is opening just then.
        .args(if load.is_kept { ["-D", SECONDS] } else { ["-n", "6400"] });
    h2load.args((!load.is_kept).then_some("-Hconnection: close"));
    // The same for all: Go would choose a post-quantum exchange, and OpenSSL a slower cipher.
    h2load
        .args(["--groups=X25519", "--tls13-ciphers=TLS_AES_128_GCM_SHA256", "--log-file"])
        .arg(&log);
    h2load.arg(format!("--connect-to={}:8443", proxy.ip)).arg(format!("https://{HOST}/"));
    let report = Running::start(&mut h2load).finish().ok().stdout;
    assert!(report.contains(" 0 3xx, 0 4xx, 0 5xx"), "{}: {report}", proxy.name);
    let log = mesh.dir.read("requests.tsv");
    let answered = log.lines().filter_map(|line| line.split_once("\t200\t")?.1.parse().ok());
    let mut micros: Vec<u64> = answered.collect();
    micros.sort_unstable();
    let requests = micros.len() as f64;
    (
        requests,
        word_after(report.split("finished in").nth(1).unwrap(), ",").parse().unwrap(),
        micros[micros.len() * 99 / 100] as f64 / 1e3,
    )
}

type Setup = fn(&Mesh, &str, &[String; 2]) -> &'static str;

fn start(mesh: &Mesh, tasks: &[String; 2], setup: Setup) -> (Proxy, Running) {
    let ip = own_address();
    let mut words = setup(mesh, &ip, tasks).split(' ');
    let name = words.next().unwrap();
    let running = Running::start(
        Command::new(name)
            .args(words)
            .current_dir(mesh.dir.path(""))
            .env("HOME", mesh.dir.path("")),
    );
    let address = format!("{ip}:8080").parse().unwrap();
    until(name, || {
        Browser::at(address).try_get("plain.example", &[]).is_ok_and(|it| it.status == 200)
    });
    (Proxy { name, ip, pid: running.pid() }, running)
}

fn haproxy(mesh: &Mesh, ip: &str, [a, b]: &[String; 2]) -> &'static str {
    let config = format!(
        "defaults\n mode http\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n \
         option forwardfor\n http-reuse always\n\
         frontend in\n bind {ip}:8080\n bind {ip}:8443 ssl crt both.pem alpn h2,http/1.1\n\
         use_backend web if {{ hdr(host),field(1,:) -i {HOST} plain.example }}\n\
         backend web\n server a {a}\n server b {b}\n"
    );
    mesh.dir.write("haproxy.cfg", config);
    "haproxy -f haproxy.cfg"
}

fn traefik(mesh: &Mesh, ip: &str, tasks: &[String; 2]) -> &'static str {
    let fixed = json!({
        "global": {"checkNewVersion": false, "sendAnonymousUsage": false},
        "entryPoints": {
            "web": {"address": format!("{ip}:8080")},
            "websecure": {"address": format!("{ip}:8443")},
        },
        "providers": {"file": {"filename": "routes.yaml"}},
    });
    let routes = json!({
        "tls": {"certificates": [{"certFile": "cert.pem", "keyFile": "key.pem"}]},
        "http": {
            "routers": {
                "plain": {"rule": "Host(`plain.example`)", "service": "web"},
                "secure": {"rule": format!("Host(`{HOST}`)"), "service": "web", "tls": {}},
                "login": {"rule": "Host(`login.example`)", "service": "web", "middlewares": ["a"]},
                "gz": {"rule": "Host(`compress.example`)", "service": "web", "middlewares": ["c"]},
            },
            "middlewares": {
                "a": {"forwardAuth": {
                    "address": format!("http://{}/verify", tasks[0]),
                    "authResponseHeaders": ["Remote-User"],
                }},
                "c": {"compress": {}},
            },
            "services": {
                "web": {
                    "loadBalancer": {
                        "servers": tasks.each_ref().map(|it| json!({
                            "url": format!("http://{it}"),
                        })),
                    },
                },
            },
        },
    });
    mesh.dir.write("traefik.yaml", fixed.to_string());
    mesh.dir.write("routes.yaml", routes.to_string());
    "traefik --configFile=traefik.yaml"
}

fn caddy(mesh: &Mesh, ip: &str, [a, b]: &[String; 2]) -> &'static str {
    let proxy = format!(
        "bind {ip}\nreverse_proxy {a} {b} {{\ntransport http {{\n\
         keepalive_idle_conns_per_host 200\n}}\n}}"
    );
    let config = format!(
        "{{\nadmin off\nauto_https off\nocsp_stapling off\n}}\n\
         http://plain.example:8080 {{\n{proxy}\n}}\nhttps://{HOST}:8443 {{\ntls cert.pem key.pem\n\
         {proxy}\n}}\n"
    );
    mesh.dir.write("Caddyfile", config);
    "caddy run"
}
