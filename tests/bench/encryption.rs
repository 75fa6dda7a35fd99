//! The tunnel beside `wireguard-go`, between the same two hosts.
//!
//! `cargo bench --bench encryption`, as root, with wireguard-go, wg and iperf3 installed.

#![allow(dead_code, unused_imports, reason = "the tests use the rest of the harness")]

#[path = "../harness/mod.rs"]
mod harness;

use harness::{measure::*, *};
use serde_json::Value;

const RUNS: usize = 5;

fn main() {
    let mesh = Mesh::on_hosts(2, "");
    mesh.run("settings set encrypt-traffic true").ok();
    mesh.dir.shell(
        "umask 077; for host in 0 1; do wg genkey | tee key$host | wg pubkey >public$host; done",
    );
    // Over addresses of its own, which the mesh does not divert.
    let _theirs = [(0, 1), (1, 0)].map(|(host, other)| {
        let link = format!("go{host}-{}", std::process::id());
        let running =
            Running::start(&mut mesh.on_host(host, &format!("exec wireguard-go -f {link}")));
        until("wireguard-go runs", || {
            mesh.shell(host, &format!("wg show {link}")).status == Some(0)
        });
        let script = format!(
            "ip address add 10.98.0.1{host}/24 dev wire
            wg set {link} private-key key{host} listen-port 51820 peer $(cat public{other}) \
            endpoint 10.98.0.1{other}:51820 allowed-ips 10.97.0.0/24
            ip address add 10.97.0.1{host}/24 dev {link}; ip link set {link} mtu 1440 up"
        );
        mesh.shell(host, &script).ok();
        running
    });
    let _server = Running::start(&mut mesh.on_host(1, "exec iperf3 -s"));
    let ends = [Network::address(1), "10.97.0.11".into()];
    for end in &ends {
        until("it is reached", || {
            mesh.shell(0, &format!("iperf3 -c {end} -n 1K")).status == Some(0)
        });
    }
    let throughput = |end: &String, streams: u32| {
        let report: Value = serde_json::from_str(
            &mesh.shell(0, &format!("iperf3 -J -t 3 -P {streams} -c {end}")).ok().stdout,
        )
        .unwrap();
        report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e6
    };
    let round_trip = |end: &String| {
        let report = mesh.shell(0, &format!("busybox ping -q -A -c 2000 {end}")).ok().stdout;
        report.rsplit('/').nth(1).unwrap().parse::<f64>().unwrap() * 1e3
    };
    let compare = |name: &str, measure: &dyn Fn(&String) -> f64| {
        let rounds = [(); RUNS].map(|()| ends.each_ref().map(measure));
        let of = |figure: fn([f64; 2]) -> f64| summary(rounds.map(figure));
        println!(
            "{name}: meshnode {}, wireguard-go {}; ratio {}",
            of(|it| it[0]),
            of(|it| it[1]),
            of(|it| it[0] / it[1])
        );
    };
    compare("one stream, Mbit/s", &|end| throughput(end, 1));
    compare("eight streams, Mbit/s", &|end| throughput(end, 8));
    compare("round trip, µs", &round_trip);
}
