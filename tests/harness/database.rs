//! A replicated PostgreSQL on test hosts, with a client on each that records what was acknowledged.

use std::{collections::BTreeSet, process::Child};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::{Finished, Mesh, Network, children, eventually, number, signal, until};

pub const DATABASE_PASSWORD: &str = "a password of the test's";
const PROCESSES: &str = include_str!("../../examples/postgres/processes.yaml");

const CLIENT: &str = "  client:
    image: shop-postgres
    command: [sleep, infinity]
    init: true
    environment: {PGUSER: postgres, PGPASSWORD: secret, PGCONNECT_TIMEOUT: 20}
    x-mesh: {disposable: [/var/lib/postgresql]}
    deploy: {mode: global}
";

/// Each inserts through its own node's published port, and connects again after any error.
pub struct Writers(Vec<Child>);

impl Drop for Writers {
    fn drop(&mut self) {
        for writer in &mut self.0 {
            signal(writer.id() as i32, Signal::SIGSTOP);
            children(writer.id() as i32).into_iter().for_each(|it| signal(it, Signal::SIGKILL));
            let _ = writer.kill();
            let _ = writer.wait();
        }
    }
}

fn psql(server: &str) -> String {
    format!(
        "PGPASSWORD=\"{DATABASE_PASSWORD}\" PGCONNECT_TIMEOUT=10 \
         $(echo /usr/lib/postgresql/*/bin/psql) -XAtq -v ON_ERROR_STOP=1 -U postgres {server}"
    )
}

fn published_port(host: usize) -> String {
    format!("-h {} -p 15432", Network::address(host))
}

impl Mesh {
    pub fn deploy_database(&self, edits: &[(&str, &str)]) -> Finished {
        self.write_database(edits);
        self.run("deploy compose.yaml")
    }

    /// Writes `examples/postgres/processes.yaml`, with the text of each pair replaced.
    pub fn write_database(&self, edits: &[(&str, &str)]) {
        // The server runs as another user, which has to reach its volume.
        self.dir.shell("chmod 755 .");
        let file = edits.iter().fold(PROCESSES.to_owned(), |text, (old, new)| {
            assert!(text.contains(old), "{old}");
            text.replace(old, new)
        });
        self.dir.write("compose.yaml", file);
        self.dir.write(".env", format!("POSTGRES_PASSWORD=\"{DATABASE_PASSWORD}\""));
    }

    /// Makes the images of `examples/shop` on each host.
    pub fn make_shop_images(&self) {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/shop/make-images");
        for host in 0..self.engines.len() {
            self.shell(host, &format!("DOCKER_HOST={} {script}", self.engine_socket(host))).ok();
        }
    }

    /// Deploys `examples/postgres/compose.yaml`, with an idle container `client` on each host.
    pub fn deploy_database_with_clients(&self) {
        self.make_shop_images();
        let file = include_str!("../../examples/postgres/compose.yaml")
            .replace("postgres:17", "shop-postgres")
            .replace("/data\"]", "\", \"./init.sql:/docker-entrypoint-initdb.d/init.sql:ro\"]")
            .replace("services:\n", &format!("services:\n{CLIENT}"));
        self.dir.write("compose.yaml", file);
        self.dir.write("init.sql", "create table orders as select 'tea' as item");
        self.dir.write(".env", "POSTGRES_PASSWORD=secret");
        let _explain = Explain(self);
        self.run("deploy compose.yaml").ok();
    }

    /// A `client` task on another host, and that host.
    pub fn client_apart_from(&self, host: usize) -> (String, usize) {
        let client = self.list("ps client").into_iter().find(|it| number(&it["node"]) != host);
        client.map(|it| (format!("client.{}", it["slot"]), number(&it["node"]))).unwrap()
    }

    /// Through the published port of the node that commands go to.
    pub fn sql(&self, query: &str) -> Finished {
        self.dir.write("query.sql", query);
        self.shell(self.via, &format!("{} -f query.sql", psql(&published_port(self.via))))
    }

    pub fn start_writers(&self, hosts: impl IntoIterator<Item = usize>) -> Writers {
        self.start_writers_to(hosts, published_port)
    }

    /// `server` gives the flags with which a host's `psql` connects.
    pub fn start_writers_to(
        &self,
        hosts: impl IntoIterator<Item = usize>,
        server: impl Fn(usize) -> String,
    ) -> Writers {
        let create = "create table if not exists rows (id uuid primary key)";
        self.shell(self.via, &format!("{} -c '{create}'", psql(&server(self.via)))).ok();
        // psql prints a row only once its commit has been acknowledged.
        self.dir.write(
            "insert.sql",
            "insert into rows values (gen_random_uuid()) \
             returning id, extract(epoch from clock_timestamp()) \\watch 0.05",
        );
        let start = |host| {
            let script = format!(
                "while :; do {} -f insert.sql >>acknowledged.{host} 2>/dev/null || :; \
                 sleep 0.1; done",
                psql(&server(host))
            );
            self.on_host(host, &script).spawn().unwrap()
        };
        let writers = Writers(hosts.into_iter().map(start).collect());
        self.until_written();
        writers
    }

    /// Each row's id, and when its insert began, in seconds since 1970.
    pub fn acknowledged(&self) -> Vec<(String, f64)> {
        let files =
            (0..self.daemons.len().max(3)).map(|it| self.dir.read(&format!("acknowledged.{it}")));
        let text = String::from_iter(files);
        let rows = text.lines().filter_map(|it| it.split_once('|'));
        rows.filter_map(|(id, at)| Some((id.to_owned(), at.parse().ok()?))).collect()
    }

    /// Until an insert that began after this call has been acknowledged.
    pub fn until_written(&self) {
        let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        until("a commit is acknowledged", || self.acknowledged().iter().any(|(_, at)| *at > now));
    }

    #[track_caller]
    pub fn assert_no_commit_is_lost(&self) {
        let acknowledged = self.acknowledged();
        let stored = eventually("the primary answers", || {
            Some(self.sql("select id from rows")).filter(|it| it.status == Some(0))
        });
        let stored = BTreeSet::from_iter(stored.stdout.lines());
        let lost = Vec::from_iter(acknowledged.iter().filter(|(id, _)| !stored.contains(&**id)));
        assert!(lost.is_empty(), "{} of {} are lost: {lost:?}", lost.len(), acknowledged.len());
    }

    /// The primary's row in `ps`.
    pub fn primary(&self) -> Value {
        eventually("there is a primary", || {
            self.list("ps db").into_iter().find(|it| it["primary"] == true)
        })
    }

    pub fn primary_host(&self) -> usize {
        number(&self.primary()["node"])
    }

    /// Until the service has settled with so many copies, and a failover would be safe.
    #[track_caller]
    pub fn until_copies(&self, count: usize) {
        let _explain = Explain(self);
        until("every copy keeps up", || {
            let answer = self.run("inspect db --json");
            let status: Value = serde_json::from_str(&answer.stdout).unwrap_or_default();
            let tasks = status["tasks"].as_array().into_iter().flatten();
            // A former primary that has just returned still calls itself one.
            let copies = tasks.filter(|it| {
                it["copy"] == if it["primary"] == true { "primary" } else { "following" }
            });
            copies.count() == count
                && status["settled"] == true
                && status["stale"] == false
                && status["replication"]["protected"] == (count > 1)
        });
    }
}

/// Shows what the service was doing when a test fails.
pub struct Explain<'a>(pub &'a Mesh);

impl Drop for Explain<'_> {
    fn drop(&mut self) {
        for command in ["ps db", "why db", "events db", "logs db --tail 40"] {
            if std::thread::panicking() {
                let Finished { stdout, stderr, .. } = self.0.run(command);
                eprintln!("--- {command}\n{stdout}{stderr}");
            }
        }
    }
}
