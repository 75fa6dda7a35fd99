//! Debian's PostgreSQL as a service, with `pgbench` for load.

use std::{net::TcpListener, process::Command};

use serde_json::{Value, json};

use super::{Finished, Mesh, Running, own_address};

pub struct Postgres {
    address: String,
    port: u16,
}

/// `script`, with the server's programs on the path.
fn with_programs(script: &str) -> String {
    format!("PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; {script}")
}

impl Postgres {
    pub fn new(mesh: &Mesh) -> Self {
        // The server runs as another user, which has to reach its volume.
        mesh.dir.shell("chmod 755 .");
        let own = TcpListener::bind((own_address(), 0)).unwrap().local_addr().unwrap();
        Self { address: own.ip().to_string(), port: own.port() }
    }

    /// It mounts the volume `pg`.
    pub fn service(&self) -> Value {
        let Self { address, port } = self;
        let serve = with_programs(&format!(
            "[ -e data/pg ] || {{ initdb --auth=trust --data-checksums data/pg; \
             echo host all all 127.0.0.0/8 trust >>data/pg/pg_hba.conf; }}; \
             exec postgres -D data/pg -k '' -h {address} -p {port}"
        ));
        json!({
            "runtime": "process",
            "user": "postgres",
            "command": ["sh", "-ec", serve.replace('$', "$$")],
            "volumes": ["pg:data"],
            "stop_signal": "SIGINT",
            "healthcheck": {
                "test": ["CMD", "pg_isready", "-h", address, "-p", port.to_string()],
                "interval": "1s", "start_period": "2m", "start_interval": "100ms",
            },
            "deploy": {"update_config": {"monitor": "0s"}},
        })
    }

    /// A `verify` command, which recovers the copy and checks every table and index. It also runs
    /// `script` against the copy.
    pub fn check(script: &str) -> Value {
        let check = with_programs(&format!(
            "rm data/pg/postmaster.pid; export PGHOST=127.0.0.1; \
             pg_ctl -s -D data/pg -l log -o \"-k '' -c fsync=off\" start; \
             pg_amcheck --install-missing --heapallindexed postgres; {script}"
        ));
        json!(["sh", "-ec", check.replace('$', "$$")])
    }

    pub fn spawn(&self, script: &str) -> Running {
        let mut command = Command::new("sh");
        command.args(["-ec", &with_programs(&format!("exec {script}"))]).env("PGUSER", "postgres");
        Running::start(command.env("PGHOST", &self.address).env("PGPORT", self.port.to_string()))
    }

    pub fn run(&self, script: &str) -> Finished {
        self.spawn(script).finish()
    }

    pub fn number(&self, query: &str) -> u64 {
        self.run(&format!("psql -Atc '{query}'")).ok().stdout.trim().parse().unwrap()
    }
}
