//! What a release stored opens, whole, in every later one.

use std::process::Command;

use serde_json::Value;

use crate::harness::*;

/// Whether `now` says all that `then` did. It may say more.
fn includes(now: &Value, then: &Value) -> bool {
    match (now, then) {
        (Value::Object(now), Value::Object(then)) => {
            then.iter().all(|(key, then)| now.get(key).is_some_and(|now| includes(now, then)))
        }
        (Value::Array(now), Value::Array(then)) => {
            now.len() >= then.len() && now.iter().zip(then).all(|(now, then)| includes(now, then))
        }
        _ => now == then,
    }
}

#[test]
fn a_data_directory_of_format_1_opens_whole() {
    open_whole(include_bytes!("../fixtures/data-format-1.tar.gz"));
}

#[test]
fn a_data_directory_of_format_2_opens_whole() {
    let mesh = open_whole(include_bytes!("../fixtures/data-format-2.tar.gz"));
    mesh.run("ls").says("suspended").says("succeeded");
    mesh.run("logs report").says("reported");
    mesh.run("trigger report").ok();
}

fn open_whole(archive: &[u8]) -> Mesh {
    let mut mesh = Mesh::empty(None);
    mesh.dir.write("old.tar.gz", archive);
    Running::start(Command::new("tar").args(["-xzf", "old.tar.gz"]).current_dir(mesh.dir.path("")))
        .finish()
        .ok();
    std::fs::rename(mesh.dir.path("data"), mesh.dir.path("n0")).unwrap();
    mesh.grow("");
    until("its tasks run again", || {
        mesh.list("ps").iter().filter(|it| it["state"] == "running").count() == 3
    });

    for answer in std::fs::read_dir(mesh.dir.path("answers")).unwrap().flatten() {
        let mut then: Value =
            serde_json::from_slice(&std::fs::read(answer.path()).unwrap()).unwrap();
        then.as_array_mut()
            .into_iter()
            .flatten()
            .for_each(|it| _ = it.as_object_mut().unwrap().remove("pid"));
        // The event of a release names its project now.
        for event in then.as_array_mut().into_iter().flatten() {
            let words = Vec::from_iter(event["message"].as_str().unwrap_or_default().split(' '));
            if let ["release", _, "of", project, ..] = words[..] {
                event["project"] = project.to_owned().into();
            }
        }
        let now = mesh.json(answer.file_name().to_str().unwrap());
        assert!(includes(&now, &then), "{:?} was {then}, and is {now}", answer.file_name());
    }
    assert_eq!(mesh.exec("db", "cat key data/log").stdout, "hunter21\n2\n2\n");
    assert_eq!(mesh.exec("web", "cat page; echo $DB_USER").stdout, "hellosomeone\n");
    assert_eq!(mesh.node(0)["labels"], serde_json::json!({"round": "1100", "zone": "a"}));
    mesh.run("ls").says("*:8080->80/tcp");
    mesh.run("logs db --revision 1").says("started");
    mesh.run("policy replay guard db").ok();
    mesh.run("rollout undo db --detach").ok();
    until("it is back at the first", || mesh.exec("db", "echo $EDITION").stdout == "1\n");
    mesh
}
