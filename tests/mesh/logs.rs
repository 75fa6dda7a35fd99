//! Reading parts of logs, and several at once.

use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn the_end_of_each_log_of_a_project_is_read_in_order_from_any_node() {
    let mesh = Mesh::of(2);
    let talker = |scale| mesh.service("v", "seq 60000", json!({"scale": scale}));
    mesh.compose(json!({"web": talker(2), "worker": talker(1)}));
    mesh.run("deploy compose.yaml").ok();
    let lines = |arguments: &str| -> Vec<Value> {
        let printed = mesh.run(&format!("logs --json {arguments}")).ok().stdout;
        printed.lines().map(|it| serde_json::from_str(it).unwrap()).collect()
    };
    until("all is written", || {
        lines("-p app --tail 1").iter().filter(|it| it["text"] == "60000").count() == 3
    });
    assert_eq!(lines("web.1 worker --tail 3").len(), 6);
    assert_eq!(lines("web --tail 0").len(), 0);

    let all = lines("web");
    assert!(all.is_sorted_by_key(|it| it["at"].as_str()));
    let first = all.iter().filter(|it| it["slot"] == 1).map(|it| it["text"].as_str().unwrap());
    assert!(first.map(|it| it.parse::<u32>().unwrap()).eq(1..=60000));
    let since = all[all.len() / 2]["at"].as_str().unwrap();
    let later = all.iter().filter(|it| it["at"].as_str() >= Some(since)).count();
    assert_eq!(lines(&format!("web --since {since}")).len(), later);

    let last = all.last().unwrap()["at"].as_str().unwrap();
    mesh.run("logs web -t --tail 1").ok().says(&format!("{last} web."));
    assert!(mesh.list("events --since 2999-01-01T00:00Z").is_empty());
    assert!(!mesh.list("events --since 1h").is_empty());
    mesh.run("logs web --since yesterday").exits(2).says("such as 10m");
    mesh.run("logs -p nope").exits(1).says("there is no project `nope`");
}

#[test]
fn a_line_of_the_longest_length_is_followed_by_no_empty_one() {
    let mesh = Mesh::of(1);
    let script = r"printf '%016384d\n%032768d\n%016384d\r\n%016385d\n\nend\n' 0 0 0 0";
    mesh.deploy("v", script, &json!({})).ok();
    let lengths = eventually("all is written", || {
        let printed = mesh.run("logs --json web").ok().stdout;
        let lines = printed.lines().map(|it| serde_json::from_str::<Value>(it).unwrap());
        let lengths: Vec<_> = lines.map(|it| it["text"].as_str().unwrap().len()).collect();
        lengths.iter().position(|it| *it == 3).map(|end| lengths[..end].to_vec())
    });
    assert_eq!(lengths, [16384, 16384, 16384, 16384, 16384, 1, 0]);
}

fn texts(mesh: &Mesh, arguments: &str) -> Vec<String> {
    let printed = mesh.run(&format!("logs --json {arguments}")).ok().stdout;
    let lines = printed.lines().map(|it| serde_json::from_str::<Value>(it).unwrap());
    lines.map(|it| it["text"].as_str().unwrap().into()).collect()
}

#[test]
fn a_search_finds_old_long_and_coloured_lines_and_says_what_was_rotated_away() {
    let mut mesh = Mesh::of(2);
    let script = r"printf 'pay\033[31mMENT 1\n%05000d payment&2\n' 0; seq 3000; await more
        echo payment 3; await flood; seq -f %01000g 12000; echo end";
    mesh.deploy("v", script, &json!({"healthcheck": {"disable": true, "test": null}})).ok();
    mesh.via = 1 - number(&mesh.list("ps")[0]["node"]);
    until("all is written", || texts(&mesh, "web -n 1") == ["3000"]);
    let last: Value = serde_json::from_str(&mesh.run("logs web -n 1 --json").stdout).unwrap();
    let until_then = format!("--until {}", last["at"].as_str().unwrap());
    mesh.dir.write("more", "");
    until("there is more", || texts(&mesh, "web -n 1") == ["payment 3"]);
    let found = |flags: &str| {
        let all = texts(&mesh, &format!("web {flags}"));
        String::from_iter(all.iter().map(|it| &it[it.len() - 1..]))
    };
    assert_eq!(found("--grep Payment"), "123");
    assert_eq!(found("--grep payment&"), "2");
    assert_eq!(found(&format!("--grep payment -n 1 {until_then}")), "2");
    mesh.run("logs web --since 1m --until 2m").exits(2).says("swap them");

    mesh.dir.write("flood", "");
    until("it has flooded its log", || texts(&mesh, "web -n 1") == ["end"]);
    for flags in ["--grep payment", &until_then, "--since 1h", ""] {
        assert!(texts(&mesh, &format!("web {flags}"))[0].contains("rotated away"), "{flags}");
    }
    assert_eq!(texts(&mesh, "web -n 3").len(), 3);
}

#[test]
fn the_last_lines_of_a_failed_task_outlive_its_revision_and_its_service() {
    let mesh = Mesh::of(2);
    let keys = json!({
        "deploy": {"update_config": {"failure_action": "rollback"}},
        "x-mesh": {"cleanup": "delete"},
    });
    mesh.deploy("v1", "echo fine", &keys).ok();
    mesh.deploy("v2", "crash", &keys).exits(3);
    mesh.deploy("v3", "", &keys).ok();
    let is_kept = || (0..2).any(|node| mesh.dir.path(&format!("n{node}/failed")).exists());
    until("the revision is deleted", is_kept);
    until("its lines are found", || !texts(&mesh, "web --revision 2").is_empty());
    let kept = mesh.run("logs web --revision 2 --json").says("v2 is broken").stdout;
    let first: Value = serde_json::from_str(kept.lines().next().unwrap()).unwrap();

    mesh.run("rm web").ok();
    for name in ["web", "app/web.1", "-p app", first["task"].as_str().unwrap()] {
        let lines = texts(&mesh, name);
        assert!(
            lines.contains(&"v2 is broken".into()) && !lines.contains(&"fine".into()),
            "{name}"
        );
    }
    let stranger = mesh.laptop("other --role read --project other");
    stranger.run("logs web").exits(1);
    stranger.may_not("logs -p app");
    mesh.run("logs worker").exits(1);
}
