//! Setting up, upgrading and rebooting hosts that have a real systemd and sshd.

use std::{
    io::{Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::harness::*;

const THREE: &str = "ssh://root@10.99.0.1 ssh://admin@10.99.0.2 ssh://root@10.99.0.3";

fn web(replicas: u32) -> Value {
    json!({
        "runtime": "process",
        "command": ["sh", "-c", "echo hi >index.html; exec busybox httpd -f -p $$PORT"],
        "ports": [{"published": 8080, "target": 80, "app_protocol": "http"}],
        "mem_limit": "64m",
        "deploy": {"replicas": replicas, "update_config": {"monitor": "0s"}},
    })
}

fn deploy(machines: &Machines, services: Value) {
    let file = json!({"services": services, "volumes": {"files": {}, "rows": {}}});
    machines.dir.write("compose.yaml", file.to_string());
    machines.run("deploy compose.yaml").ok();
}

/// Sets the hosts up, with the address that a load balancer checks.
fn form_mesh(machines: &Machines) {
    for host in 0..3 {
        machines
            .ssh(host, "echo MESHNODE_METRICS_LISTEN=0.0.0.0:9421 >>/etc/default/meshnode")
            .ok();
    }
    machines.run(&format!("setup --yes {THREE}")).ok();
}

fn get(host: usize, port: u16, path: &str) -> std::io::Result<String> {
    let address = format!("{}:{port}", Network::address(host)).parse().unwrap();
    let (mut stream, mut answer) =
        (TcpStream::connect_timeout(&address, Duration::from_secs(20))?, String::new());
    stream.set_read_timeout(Some(Duration::from_secs(20)))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut answer).map(|_| answer)
}

/// Sends requests during `work` as a load balancer would, but never sends one twice.
fn under_traffic(machines: &Machines, work: impl FnOnce()) {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_done = &AtomicBool::new(false);
    let visit = |host| {
        machines.enter_laptop();
        let (mut answered, mut failures) = (0, Vec::new());
        while !is_done.load(Relaxed) {
            let is_ready = get(host, 9421, "/v1/ready").is_ok_and(|it| it.contains(" 200 "));
            for _ in 0..20 {
                match is_ready.then(|| get(host, 8080, "/")) {
                    Some(Ok(answer)) if answer.ends_with("hi\n") => answered += 1,
                    failure => failures.extend(failure),
                }
                std::thread::sleep(Duration::from_millis(50));
            }
        }
        assert!(
            failures.is_empty() && answered > 0,
            "h{host}: {answered} answers, and {failures:?}"
        );
        println!("h{host} answered {answered} requests");
    };
    std::thread::scope(|scope| {
        let _done = Done(is_done);
        (0..3).for_each(|host| drop(scope.spawn(move || visit(host))));
        work();
    });
}

fn on_each(machines: &Machines, script: &str) -> Vec<String> {
    (0..3).map(|host| machines.ssh(host, script).ok().stdout).collect()
}

fn boot_ids(machines: &Machines) -> Vec<String> {
    on_each(machines, "cat /proc/sys/kernel/random/boot_id")
}

/// Another build: the same program, with `mark` at its end.
fn build(machines: &Machines, mark: &str) {
    machines.dir.shell(&format!("cp meshnode {mark}; printf {mark} >>{mark}"));
}

fn marks(machines: &Machines) -> Vec<String> {
    on_each(machines, "tail -c 4 /proc/$(systemctl show -P MainPID meshnode)/exe")
}

#[test]
#[ignore = "needs root, and a Debian root with systemd in SYSTEMD_ROOT"]
fn setup_changes_nothing_unasked_resumes_after_a_failure_and_adds_a_host() {
    let machines = Machines::boot(4);
    let is_bare =
        |host| machines.ssh(host, "command -v nft || command -v meshnode").status != Some(0);
    let setup = |flags: &str| machines.run(&format!("setup {THREE} {flags}"));
    setup("--dry-run")
        .ok()
        .says("found a new mesh as h0, at 10.99.0.1:7421")
        .says("--install-docker");
    setup("").exits(6).says("join the mesh as h2").says("add --yes");
    machines.network.separate(2, 0);
    setup("--yes").exits(6).says("ssh://root@10.99.0.1 cannot reach TCP 10.99.0.3:7421");
    assert!((0..3).all(is_bare));
    machines.network.heal(2);

    machines.ssh(2, "echo MESHNODE_FAILURE_TIMEOUT=soon >/etc/default/meshnode").ok();
    setup("--yes").exits(1).says("soon").says("run the same command again");
    machines.ssh(2, "sed -i /soon/d /etc/default/meshnode").ok();
    // As if it had failed too, and had then been started by hand.
    machines.ssh(0, "systemctl disable meshnode; touch /var/lib/meshnode-setup").ok();
    let again = setup("--yes").ok().says("ssh://admin@10.99.0.2: nothing to change");
    assert!(!again.stdout.contains("sending the binary"));
    assert_eq!(on_each(&machines, "systemctl is-enabled meshnode"), ["enabled\n"; 3]);
    setup("").ok().says("Commands now go to this mesh");
    deploy(&machines, json!({"web": web(2)}));

    machines
        .run("setup --yes --install-docker ssh://admin@10.99.0.4")
        .ok()
        .says("The mesh has the nodes h0, h1, h2");
    let nodes = machines.list("nodes --host ssh://admin@10.99.0.4");
    assert_eq!(
        Vec::from_iter(nodes.iter().map(|it| it["engine"] == true)),
        [false, false, false, true]
    );
    assert_eq!(machines.run("settings get encrypt-traffic").ok().stdout, "true\n");
    let token = machines.run("token").ok().stdout;
    let logs = machines.dir.read("ssh_calls") + &machines.dir.read("h1.log");
    assert!(
        !(logs + &on_each(&machines, "cat /etc/default/meshnode").concat()).contains(token.trim())
    );
}

#[test]
#[ignore = "needs root, and a Debian root with systemd in SYSTEMD_ROOT"]
fn three_bare_hosts_become_a_mesh_and_are_upgraded_and_rebooted_under_traffic() {
    let machines = Machines::boot(3);
    let package = Machines::source("packaging/build-deb");
    machines.dir.shell(&format!(
        "mv $(DPKG_DEB_COMPRESSOR_LEVEL=0 {} meshnode .) m.deb",
        package.display()
    ));
    machines.copy("m.deb", 1, "/var/tmp/m.deb");
    machines
        .ssh(1, "apt-get update -qq; apt-get install -y -qq --no-install-recommends /var/tmp/m.deb")
        .ok();
    form_mesh(&machines);

    let recipe = include_str!("../../node/dashboard/tests/recipe.sh").replace('$', "$$");
    let steps = ["position", "fence", "promote", "follow", "rejoin"];
    let replication =
        Value::from_iter(steps.map(|it| (it, json!(["sh", "-c", recipe, "recipe", it]))));
    let idle = |mut service: Value| {
        let deploy = json!({"update_config": {"monitor": "0s"}});
        overlay(
            &mut service,
            json!({"runtime": "process", "command": "sleep 3600", "deploy": deploy}),
        );
        service
    };
    let db = idle(json!({
        "environment": {"FAULTS": "/none"}, "expose": [5000], "volumes": ["rows:data"],
        "deploy": {"replicas": 3}, "x-mesh": {"replication": replication},
    }));
    deploy(
        &machines,
        json!({"web": web(2), "db": db, "store": idle(json!({"volumes": ["files:data"]}))}),
    );
    let pids = || Vec::from_iter(machines.list("ps").iter().map(|it| it["pid"].clone()));
    let (pids_before, booted) = (pids(), boot_ids(&machines));

    ["good", "dies"].into_iter().for_each(|it| build(&machines, it));
    let veto = "[Service]\nExecStartPre=sh -c \"tail -c 4 /usr/bin/meshnode | grep -qv dies\"";
    on_each(
        &machines,
        &format!(
            "mkdir /etc/systemd/system/meshnode.service.d; cd $_; echo '{veto}' >veto.conf
             systemctl daemon-reload"
        ),
    );
    machines.run("node upgrade --binary good --dry-run").ok().says("h2: would be upgraded");
    assert!(!marks(&machines).contains(&"good".into()));
    under_traffic(&machines, || {
        machines.run("node upgrade --binary good").ok().says("h2: upgraded, and healthy");
        machines.run("node upgrade --binary good").ok().says("h1: already runs this binary");
        machines.run("node upgrade h2 --binary compose.yaml").exits(3).says("nothing was changed");
        machines
            .run("node upgrade h1 h2 --binary dies --timeout 20s")
            .exits(3)
            .says("back on its old binary");
        assert_eq!(marks(&machines), ["good"; 3]);
        assert_eq!(pids(), pids_before);
        let package = machines
            .ssh(1, "dpkg --status meshnode; dpkg --verify meshnode")
            .says("install ok installed");
        assert!(
            package.stdout.contains("/etc/default/meshnode")
                && !package.stdout.contains("/usr/bin/meshnode")
        );

        machines.run("node reboot --all").exits(6).says("app/store.1 stops until the host is back");
        assert_eq!(boot_ids(&machines), booted);
        machines.run("node reboot --all --yes").ok();
    });
    assert!(boot_ids(&machines).iter().zip(&booted).all(|(now, before)| now != before));
    assert!(machines.list("nodes").iter().all(|it| it["availability"] == "active"));
    assert!(machines.list("ls").iter().all(|it| it["health"]["state"] == "ok"));
    let events = machines.run("events db").ok().stdout;
    let mut elections = events.lines().filter(|it| it.contains("is the primary in term"));
    assert!(
        elections.clone().count() > 0 && elections.all(|it| it.contains("to leave")),
        "{events}"
    );

    machines.ssh(0, "systemctl stop meshnode").ok();
    until("h0 is missed", || machines.list("nodes")[0]["state"] != "alive");
    machines.run("node reboot h1 --yes").exits(6).says("no quorum without node h1");
    machines.run("node upgrade h1 --binary dies").exits(6).says("no quorum without node h1");
}

#[test]
#[ignore = "needs root, and a Debian root with systemd in SYSTEMD_ROOT"]
fn a_plain_reboot_fails_no_request() {
    let machines = Machines::boot(3);
    form_mesh(&machines);
    deploy(&machines, json!({"web": web(3)}));
    let leader = machines.list("nodes").iter().position(|it| it["leader"] == true).unwrap();
    under_traffic(&machines, || {
        machines.ssh(leader, "systemctl restart meshnode").ok();
        until("it is back", || machines.list("ls")[0]["health"]["state"] == "ok");
        machines.ssh(leader, "reboot");
        until("its task has stopped", || {
            machines.run("ls").stdout.contains("as its host went down")
        });
        until("it is back", || machines.run("ls").stdout.contains("ok      3/3"));
    });
    machines.run("events").ok().says(&format!("node h{leader} is rebooting"));
}

#[test]
#[ignore = "needs root, and a Debian root with systemd in SYSTEMD_ROOT"]
fn a_reboot_that_is_refused_or_hung_up_on_leaves_its_node_active() {
    let machines = Machines::boot(3);
    form_mesh(&machines);
    machines.ssh(2, "systemctl disable meshnode").ok();
    machines.run("node reboot h2").exits(6).says("systemctl enable meshnode");

    let job = json!({
        "runtime": "process", "command": "sleep 3600", "x-mesh": {"schedule": "@yearly"},
        "deploy": {"placement": {"constraints": ["node.hostname == h1"]}},
    });
    deploy(&machines, json!({"job": job}));
    machines.run("trigger job --detach").ok();
    until("it runs", || machines.list("ps").iter().any(|it| it["state"] == "running"));
    let (booted, availability) =
        (boot_ids(&machines), || machines.list("nodes")[1]["availability"].clone());
    machines.run("node reboot h1 --dry-run").ok().says("app/job.1 is a running job");
    let reboot = machines.spawn("node reboot h1");
    until("the job holds up the drain", || availability() == "drained");
    // A terminal signals the command's `ssh` too.
    let group = [reboot.pid()].into_iter().chain(children(reboot.pid()));
    group.for_each(|it| signal(it, Signal::SIGHUP));
    reboot.finish().exits(130).says("h1 was not rebooted");
    assert_eq!(availability(), "active");

    // Its reader goes away as the drain begins.
    let unread = machines.ssh(0, "meshnode node reboot h1 --timeout 2s | sed /draining/q");
    unread.says("h1 was not rebooted: after 2s, it still runs app/job.1");
    assert_eq!((availability(), boot_ids(&machines)), (json!("active"), booted));
}
