//! Hosts that are added without a deploy.

use serde_json::{Value, json};

use crate::{certificates::served, harness::*};

fn deploy(mesh: &Mesh, project: &str, version: &str, rules: Value) -> Finished {
    mesh.compose(json!({"web": mesh.site(version, rules)}));
    mesh.run(&format!("deploy -p {project} compose.yaml"))
}

fn shop() -> Value {
    let admin = json!({"host": "shop.example", "path": "/admin", "allow": "192.0.2.1"});
    json!([{"host": "shop.example"}, admin])
}

#[test]
fn an_added_host_has_every_rule_of_its_model_and_belongs_to_its_project() {
    let mesh = Mesh::with_ingress(2);
    deploy(&mesh, "shop", "v1", shop()).ok();
    deploy(&mesh, "blog", "blog", json!([{"host": "blog.example"}])).ok();
    let (ci, mut browser) =
        (mesh.laptop("ci --role deploy -p shop"), Browser::at(mesh.at(1, 8080)));
    ci.run("ingress add Customer.Example. --like shop.example").ok();
    ci.run("ingress add customer.example --like shop.example").ok();
    let page = browser.get("customer.example");
    assert_eq!((&*page.task(), page.received("host")), ("v1.1", Some("customer.example")));
    assert_eq!(browser.get("customer.example/Admin").status, 403);
    assert_eq!(mesh.list("rollout history -p shop").len(), 1);
    ci.run("ingress ls customer.example").ok().says("like shop.example");

    ci.run("ingress add blog.example --like shop.example").exits(2).says("another project");
    ci.run("ingress add x.example --like blog.example").exits(1).says("no rule has the host");
    ci.run("ingress add x_/y --like shop.example").exits(2);
    deploy(&mesh, "blog", "blog", json!([{"host": "customer.example"}])).exits(2);
    let other = mesh.laptop("other --role deploy -p blog");
    other.may_not("ingress rm customer.example");
    assert!(!other.run("ingress").ok().stdout.contains("customer"));

    // Whoever takes the model's name later does not get the customer's visitors.
    mesh.run("rm -p shop").ok();
    deploy(&mesh, "blog", "blog", shop()).ok();
    assert_eq!(browser.get("customer.example").status, 404);
    mesh.run("ingress ls customer.example").says("it is not served");
    ci.run("ingress rm customer.example").ok();
    mesh.run("ingress ls customer.example").exits(1);
}

#[test]
#[ignore = "needs Pebble and curl"]
fn an_added_hosts_certificate_is_ordered_only_once_its_name_leads_here() {
    let mesh = Mesh::with_ingress(1);
    let (pebble, address) = (Pebble::start(&mesh, 0, 90 * 86_400), mesh.at(0, 8443));
    let rules = json!([{"host": "shop.example", "port": 80}]);
    mesh.compose(json!({"web": mesh.web("v1", json!({"x-mesh": {"ingress": rules}}))}));
    mesh.run("deploy compose.yaml").ok();
    let (root, elsewhere) = (pebble.root(), own_address());
    pebble.point("customer.example", &elsewhere);
    mesh.run("ingress add customer.example --like shop.example").ok();
    let row = || mesh.list("ingress ls customer.example").remove(0);
    until("it says why", || {
        row()["problem"].to_string().contains(&format!("leads to {elsewhere}"))
    });
    served(address, &root, "shop.example");
    assert_eq!((&row()["certificate"], pebble.orders()), (&json!("waiting-for-dns"), 1));

    pebble.point("customer.example", &address.ip().to_string());
    served(address, &root, "customer.example");
    assert_eq!((&row()["certificate"], pebble.orders()), (&json!("valid"), 2));
}

/// The benchmark `previews` holds 5,000.
#[test]
fn many_added_hosts_are_served_and_outlast_a_restart() {
    let mut mesh = Mesh::with_ingress(1);
    deploy(&mesh, "shop", "v1", shop()).ok();
    let hosts = Vec::from_iter((0..200).map(|it| format!("c{it}.example")));
    std::thread::scope(|scope| {
        for part in hosts.chunks(50) {
            scope.spawn(|| part.iter().for_each(|it| mesh.add_host_like(it, "shop.example")));
        }
    });
    mesh.kill_host(0);
    mesh.start(0, "");
    let mut browser = Browser::at(mesh.at(0, 8080));
    until("it is back", || browser.try_get("shop.example", &[]).is_ok_and(|it| it.status == 200));
    assert!(hosts.iter().all(|it| browser.get(it).task() == "v1.1"));
    assert_eq!(mesh.list("ingress").len(), 202);
}
