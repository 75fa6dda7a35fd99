//! `examples/postgres/compose.yaml`, on an image that is built like the official one.

use crate::harness::*;

#[test]
#[ignore = "needs root, Docker and Debian's PostgreSQL"]
fn the_name_leads_to_the_primary_and_connections_to_a_dead_one_are_reset() {
    let mut mesh = Mesh::with_engines(3, "");
    mesh.deploy_database_with_clients();
    let explain = Explain(&mesh);
    let old = mesh.primary_host();
    let (client, host) = mesh.client_apart_from(old);
    let sql = |mesh: &Mesh, name: &str, query: &str| {
        mesh.exec(&client, &format!("psql -h {name} -Atqc \"{query}\""))
    };
    for _ in 0..4 {
        assert_eq!(sql(&mesh, "db", "select pg_is_in_recovery()").ok().stdout, "f\n");
        assert_eq!(sql(&mesh, "replicas.db", "select pg_is_in_recovery()").ok().stdout, "t\n");
    }
    mesh.exec("db", "psql -U postgres -c \"insert into orders values ('jam')\"").ok();

    // This client has nothing to send, so only the mesh can tell it that its server is gone.
    drop(explain);
    mesh.via = host;
    let waiting = mesh.spawn(&format!("exec {client} -- psql -h db -c select/**/pg_sleep(600)"));
    let asleep = "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and \
                  query_start < now() - interval '1s'";
    until("its query runs", || sql(&mesh, "db", asleep).stdout == "1\n");
    mesh.network().cut(old);
    mesh.kill_host(old);
    mesh.via = host;
    let explain = Explain(&mesh);
    waiting.finish().exits(2);
    let orders = eventually("a commit is acknowledged", || {
        let query = "create table if not exists later (); table orders";
        Some(sql(&mesh, "db", query)).filter(|it| it.status == Some(0))
    });
    assert_eq!(orders.stdout, "tea\njam\n");
    drop(explain);

    mesh.network().heal(old);
    mesh.restart_engine(old);
    mesh.start(old, "");
    mesh.until_copies(3);
    mesh.run("switchover db 1").ok();
    assert_eq!(sql(&mesh, "db", "table orders").ok().stdout, "tea\njam\n");
}
