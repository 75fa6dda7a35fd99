//! The steps of the `postgres` recipe, run without a mesh, at moments that a mesh seldom hits.

use std::process::Command;

use crate::harness::*;

const RECIPE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src/agent/recipe/postgres.sh");

/// Runs `script` as the owner of the data, with what a task's command would have.
fn spawn(dir: &Scratch, script: &str) -> Running {
    let script = format!(
        "export MESH_TASK_DIR=$PWD MESH_REPLICATION_VOLUMES=$PWD PGDATA=$PWD/data PGHOST=$PWD \
         MESH_TASK=task MESH_COPY=copy MESH_TERM=1 MESH_SEQUENCE=1 MESH_REPLICATION_PORT=5432 \
         MESH_REPLICATION_PASSWORD_FILE=password MESH_PRIMARY_HOST=$PWD MESH_PRIMARY_PORT=1; \
         PATH=$(echo /usr/lib/postgresql/*/bin):$PATH; {script}"
    );
    let mut command = Command::new("gosu");
    Running::start(command.args(["postgres", "sh", "-ec", &script]).current_dir(dir.path("")))
}

#[test]
#[ignore = "needs root, gosu and Debian's PostgreSQL"]
fn a_server_gets_the_settings_that_were_changed_just_after_it_read_them() {
    let dir = Scratch::new();
    dir.write("password", "secret");
    dir.shell(&format!("cp {RECIPE} recipe.sh; mkfifo pid; chown -R postgres ."));
    let run = |script: &str| spawn(&dir, script).finish();
    run("initdb --no-sync --auth=trust; touch data/standby.signal").ok();

    // The server writes to the pipe after it has read its settings, and before it gives a status.
    let _task = spawn(&dir, "exec sh recipe.sh start postgres -h '' -c external_pid_file=$PWD/pid");
    until("the server has read its settings", || !dir.read("data/postmaster.pid").is_empty());
    run("sh recipe.sh follow").ok();
    run("cat pid").ok();

    until("it has its primary's address", || {
        run("sh recipe.sh follow").ok();
        run("psql -Atc 'show primary_conninfo'").stdout.contains("application_name=copy")
    });
}
