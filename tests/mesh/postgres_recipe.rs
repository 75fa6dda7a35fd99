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

fn run(dir: &Scratch, script: &str) -> Finished {
    spawn(dir, script).finish()
}

/// The data of a replica that has never run.
fn replica() -> Scratch {
    let dir = Scratch::new();
    dir.write("password", "secret");
    dir.shell(&format!("cp {RECIPE} recipe.sh; mkfifo pipe; chown -R postgres ."));
    run(&dir, "initdb --no-sync --auth=trust; touch data/standby.signal").ok();
    dir
}

/// The server writes to the pipe after it has read its settings, and before it gives a status.
fn start_until_the_pipe_is_read(dir: &Scratch) -> Running {
    let task = spawn(dir, "exec sh recipe.sh start postgres -h '' -c external_pid_file=$PWD/pipe");
    until("the server has read its settings", || !dir.read("data/postmaster.pid").is_empty());
    task
}

#[test]
#[ignore = "needs root, gosu and Debian's PostgreSQL"]
fn a_server_gets_the_settings_that_were_changed_just_after_it_read_them() {
    let dir = replica();
    let _task = start_until_the_pipe_is_read(&dir);
    run(&dir, "sh recipe.sh follow; cat pipe").ok();
    until("it has its primary's address", || {
        run(&dir, "sh recipe.sh follow").ok();
        run(&dir, "psql -Atc 'show primary_conninfo'").stdout.contains("application_name=copy")
    });
}

#[test]
#[ignore = "needs root, gosu and Debian's PostgreSQL"]
fn a_rewound_copy_that_is_slow_to_start_is_not_taken_for_one_that_lacks_its_log() {
    let dir = replica();
    let primary = "cp -a data primary; cd primary; rm standby.signal; echo 1 >meshnode-term
        pg_ctl start -D . -l log -o \"-p 1 -h '' -k $PGHOST\"
        psql -p 1 -c 'create role meshnode_replication superuser replication login'";
    run(&dir, primary).ok();
    let _task = start_until_the_pipe_is_read(&dir);
    // Three checks have found no progress, and the last is due.
    run(&dir, "echo incomplete rewind >>data/PG_VERSION; echo 3 1 >.meshnode-task/stalled").ok();
    assert_eq!(run(&dir, "sh recipe.sh follow; sh recipe.sh position").ok().stdout, "waiting 1\n");
}
