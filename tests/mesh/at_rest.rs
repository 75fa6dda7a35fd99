//! Secrets in stores and backups.

use std::fs;

use age::secrecy::ExposeSecret;
use nix::sys::signal::Signal;

use crate::harness::*;

const SECRET: &str = "a-secret-to-look-for";

fn with_secret() -> Mesh {
    let mesh = Mesh::of(1);
    mesh.dir.write("secret", SECRET);
    mesh.run("secret set token secret").ok();
    mesh
}

fn shows_secret(mesh: &Mesh, file: &str) -> bool {
    fs::read(mesh.dir.path(file)).unwrap().windows(SECRET.len()).any(|it| it == SECRET.as_bytes())
}

#[test]
fn a_store_takes_a_key_changes_it_and_gives_it_up_and_loses_nothing_to_a_wrong_one() {
    let mut mesh = with_secret();
    mesh.dir.write("a", "a".repeat(32));
    mesh.dir.write("a-saved-on-windows", format!("\u{feff}{}\r\n", "a".repeat(32)));
    mesh.dir.write("store-key", [0xfe; 32]);
    mesh.dir.write("short", "password");
    let restart = |mesh: &mut Mesh, flags: &str| {
        mesh.start(0, flags);
        mesh.run("secret ls").ok().says("token");
        mesh.run("secret set again secret").ok();
        mesh.stop_daemon(0, Signal::SIGKILL);
        shows_secret(mesh, "n0/catalog.redb")
    };
    mesh.stop_daemon(0, Signal::SIGTERM);
    assert!(!restart(&mut mesh, "--store-key-file a"));
    for (flags, why) in [
        ("", "encrypted with a key"),
        ("--store-key-file store-key", "another key"),
        ("--store-key-file short", "32 bytes"),
    ] {
        Running::start(&mut mesh.dir.command(&format!("start --data-dir n0 {flags}")))
            .finish()
            .exits(1)
            .says(why);
    }
    assert!(!restart(
        &mut mesh,
        "--store-key-file store-key --old-store-key-file a-saved-on-windows"
    ));

    let as_unit = Running::start(
        mesh.dir.command("start --data-dir n0").env("CREDENTIALS_DIRECTORY", mesh.dir.path("")),
    );
    until("it runs", || mesh.run("secret ls").stdout.contains("token"));
    drop(as_unit);
    assert!(restart(&mut mesh, "--old-store-key-file store-key"));
}

#[test]
fn an_encrypted_backup_is_restored_by_its_key_or_its_passphrase_alone() {
    #[expect(deprecated, reason = "most people have such a key")]
    let (mesh, key) = (with_secret(), age::x25519::Identity::generate());
    mesh.dir.write("key", format!("# made today\r\n{}\r\n", key.to_string().expose_secret()));
    mesh.dir.write("passphrase", "correct horse\n");
    mesh.dir.write("wrong", "wrong");
    mesh.run("backup b --recipient nonsense").exits(2);
    for (flags, file) in [
        (format!("--recipient {}", key.to_public()), "key"),
        ("--passphrase-file passphrase".into(), "passphrase"),
    ] {
        mesh.run(&format!("backup b {flags}")).ok();
        assert!(!shows_secret(&mesh, "b"));
        let restore = |flags: &str| {
            Running::start(&mut mesh.dir.command(&format!(
                "start --listen {}:0 --data-dir {file}-node --restore b {flags}",
                own_address()
            )))
        };
        restore("").finish().exits(1).says("--restore-key-file");
        restore("--restore-key-file wrong").finish().exits(1).says("key");
        let _node = restore(&format!("--restore-key-file {file}"));
        until("it is restored", || {
            mesh.run(&format!("secret ls --socket {file}-node/meshnode.sock"))
                .stdout
                .contains("token")
        });
    }
}
