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
