//! Rotating a secret while a rollout is halted.

use mesh_core::{
    catalog::{Command, ServiceCommand, view::contents},
    model::{ContentKind, File, ServiceSpec},
    policy::Hook,
};

use super::{mesh::*, tasks::*};

fn key() -> (ContentKind, String) {
    (ContentKind::Secret, "key".into())
}

fn set(content: &str) -> Command {
    let (kind, name) = key();
    Command::SetContent { kind, name, bytes: content.into() }
}

fn canary(version: &str, replicas: u32) -> ServiceSpec {
    let file = File { target: "key".into(), stored: Some(key()), ..File::default() };
    web(version, replicas).choosing(Hook::Pace, "canary").with(|it| it.template.files.push(file))
}

fn deployed(replicas: u32) -> Mesh {
    let mut mesh = Mesh::of(1);
    mesh.give(set("old"));
    mesh.deploy([canary("v1", replicas)]).done();
    mesh
}

fn running(mesh: &Mesh) -> Vec<String> {
    mesh.alive().iter().map(|it| format!("{} {}", it.version, it.secret)).collect()
}

#[test]
fn a_new_secret_reaches_both_revisions_of_a_paused_rollout_and_does_not_resume_it() {
    let mut mesh = deployed(4);
    mesh.deploy([canary("v2", 4)]).halted("paused");
    mesh.run(set("new")).halted("while its rollout was halted");
    assert_eq!(running(&mesh), ["v2 new", "v1 new", "v1 new", "v1 new"]);
    assert_eq!(contents::services_behind(&mesh.catalog, &key()).count(), 0);
    mesh.undo("web").done();
    assert!(contents::outdated_secrets(&mesh.catalog, mesh.service("web").target()).is_empty());
    assert_eq!(running(&mesh), ["v1 new"; 4]);
}

#[test]
fn a_secret_that_changes_while_a_halted_service_is_suspended_is_the_one_it_resumes_with() {
    let mut mesh = deployed(2);
    mesh.deploy([canary("v2", 2)]).halted("paused");
    mesh.suspend("web", true).done();
    mesh.give(set("new"));
    mesh.suspend("web", false).done();
    assert_eq!(running(&mesh), ["v1 new"; 2]);
}

#[test]
fn neither_a_rotation_nor_a_restart_takes_a_service_out_of_its_atomic_release() {
    let mut mesh = deployed(2);
    let deploying = mesh.give_atomic([canary("v2", 2)]);
    mesh.finish(deploying).halted("paused");
    assert!(mesh.refusal(set("new")).contains("atomic release"));
    let restart = Command::Service(mesh.id("web"), ServiceCommand::Restart);
    assert!(mesh.refusal(restart).contains("rollout cancel"));
    mesh.rollout("web", ServiceCommand::Cancel).halted("cancelled");
    mesh.give(set("new"));
}
