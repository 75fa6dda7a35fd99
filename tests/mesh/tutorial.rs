//! Runs the code blocks of docs/tutorial.md on three test hosts.
//!
//! The words after a block's language say what to do with it: `start N` runs a daemon on host N,
//! `on N` runs commands there, `background N` leaves them running, and a file name saves the block.
//! A `text` block is output that the previous commands must have printed, with `...` for any text.

use std::process::Command;

use crate::harness::*;

const TUTORIAL: &str = include_str!("../../docs/tutorial.md");

/// Stands in for the public image, which a test host cannot pull.
const MAKE_NGINX: &str = r#"
    cp -a busybox nginx
    mkdir -p nginx/etc/nginx/conf.d nginx/var/lib/nginx nginx/var/log/nginx
    programs="/usr/sbin/nginx /usr/bin/curl"
    cp -L --parents -t nginx $programs $(ldd $programs | grep -oP '/\S+(?= \(0x)' | sort -u)
    echo 'root:x:0:0::/:/bin/sh' >nginx/etc/passwd
    echo 'root:x:0:' >nginx/etc/group
    echo 'user root; daemon off; pid /tmp/pid; events {}
        http { access_log off; include conf.d/*.conf; }' >nginx/etc/nginx/nginx.conf
"#;

/// `script`, as root would run it on `host`, with its output in one stream.
fn terminal(mesh: &Mesh, host: usize, script: &str) -> Command {
    let program = this_build();
    let script = format!("PATH={}:$PATH; exec 2>&1; {script}", program.parent().unwrap().display());
    let mut command = mesh.on_host(host, &script);
    command
        .env("MESHNODE_DATA_DIR", mesh.dir.path(&format!("n{host}")))
        .env("DOCKER_HOST", mesh.engine_socket(host))
        .env("SSL_CERT_FILE", mesh.dir.path("roots.pem"))
        .env("HOME", mesh.dir.path(""));
    command
}

fn matches(pattern: &str, line: &str) -> bool {
    let mut parts = pattern.split("...").map(str::trim);
    parts.try_fold(line, |rest, part| Some(rest.split_once(part)?.1)).is_some()
}

#[test]
#[ignore = "needs root, an engine, nginx, curl and Pebble"]
fn its_commands_lead_to_a_judged_https_release() {
    let mesh = Mesh::with_engines_and_a_visitor(3);
    mesh.dir.shell(MAKE_NGINX);
    (0..3)
        .for_each(|host| mesh.import(host, "nginx", "nginx:1.27", &[r#"CMD ["/usr/sbin/nginx"]"#]));
    let pebble = Pebble::on_host(&mesh, 3);
    mesh.dir.write("issuer.pem", pebble.root());
    let resolve = format!("hello.example.com:443:{}", Network::address(1));
    mesh.dir.write(".curlrc", format!("cacert = issuer.pem\nresolve = \"{resolve}\"\n"));
    let run = |host, script: &str| Running::start(&mut terminal(&mesh, host, script)).finish();

    let (mut printed, mut token, mut running) = (String::new(), String::new(), Vec::new());
    for block in TUTORIAL.split("```").skip(1).step_by(2) {
        let (info, text) = block.split_once('\n').unwrap();
        let text = text.replace("10.0.0.", "10.99.0.").replace("mesh-...", &token);
        let host = |number: &str| number.parse::<usize>().unwrap() - 1;
        match info.split(' ').collect::<Vec<_>>()[..] {
            ["sh", "start", number] => {
                let host = host(number);
                running.push(Running::start(&mut terminal(&mesh, host, &text)));
                let use_pebble = format!("settings set acme-directory {}", pebble.directory());
                until("the node is ready", || {
                    run(host, &format!("meshnode {use_pebble}")).status == Some(0)
                });
            }
            ["sh", "background", number] => {
                running.push(Running::start(&mut terminal(&mesh, host(number), &text)));
            }
            ["sh", "on", number] => {
                printed = run(host(number), &text).ok().stdout;
                if text.trim() == "meshnode token" {
                    token = printed.trim().into();
                }
            }
            ["text"] => text.lines().for_each(|pattern| {
                let found = printed.lines().any(|line| matches(pattern, line));
                assert!(found, "no {pattern:?} in:\n{printed}");
            }),
            [_, file] => mesh.dir.write(file, text),
            _ => panic!("the test does not know what to do with a block marked {info:?}"),
        }
    }
    assert_eq!(pebble.orders(), 1);
    assert_eq!(run(0, "meshnode ls --json").ok().stdout.trim(), "[]");
}
