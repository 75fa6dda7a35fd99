#!/bin/sh
# The server, its health check and its binding commands. A binding command may be run more than
# once for one MESH_BINDING, so each is safe to repeat.
set -eu
for bin in /usr/lib/postgresql/*/bin; do PATH=$bin:$PATH; done
# The socket is in the task's own directory, so only the task can be the superuser.
export PGHOST="$MESH_TASK_DIR" PGPORT="$PORT"
name="binding_${MESH_BINDING:-}"

case $1 in
serve)
  [ -e data/pg/PG_VERSION ] || initdb --auth-local=trust --auth-host=scram-sha-256 data/pg
  exec postgres -D data/pg -k "$PGHOST" -h 127.0.0.1
  ;;
ready)
  exec pg_isready
  ;;
bind)
  password=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ')
  psql -q -v ON_ERROR_STOP=1 <<SQL
SELECT 'CREATE ROLE $name' WHERE NOT EXISTS (SELECT FROM pg_roles WHERE rolname = '$name') \gexec
ALTER ROLE $name LOGIN PASSWORD '$password';
SELECT 'CREATE DATABASE $name OWNER $name'
  WHERE NOT EXISTS (SELECT FROM pg_database WHERE datname = '$name') \gexec
SQL
  printf '%s\n' PGHOST=127.0.0.1 "PGPORT=$PORT" "PGUSER=$name" "PGDATABASE=$name" "PGPASSWORD=$password"
  ;;
unbind)
  # The user goes, and its data stays.
  psql -q -v ON_ERROR_STOP=1 <<SQL
SELECT 'REASSIGN OWNED BY $name TO postgres' FROM pg_roles WHERE rolname = '$name' \gexec
SELECT EXISTS (SELECT FROM pg_database WHERE datname = '$name') AS has_data \gset
\if :has_data
  \connect $name
  SELECT 'REASSIGN OWNED BY $name TO postgres' FROM pg_roles WHERE rolname = '$name' \gexec
\endif
DROP ROLE IF EXISTS $name;
SQL
  ;;
esac
