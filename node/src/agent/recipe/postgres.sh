#!/bin/sh
# The `postgres` recipe: streaming replication with a quorum commit, for PostgreSQL 13 and later.
#
# `start` is the task's main process. It runs one job at a time (the server, a clone or a rewind) when another
# step orders one, so the server can stop without ending the task. The steps share files in $run, which every
# start clears. Only the term and the server's own files are kept in $PGDATA.
set -eu

run=${MESH_TASK_DIR:-/dev/shm}/.meshnode-$MESH_TASK
role=meshnode_replication
# A second line of PG_VERSION, which is the one file that pg_rewind leaves alone.
incomplete='incomplete rewind'
# A replica that is further behind gets no readers.
max_lag_bytes=16777216
export PGCONNECT_TIMEOUT=5

fail() {
  echo "meshnode: $*" >&2
  exit 1
}

# Replaces this process with a step of this script, as the owner of the data.
exec_as_owner() {
  [ "$(id -u)" = 0 ] || exec sh "$0" "$@"
  if command -v gosu >/dev/null; then exec gosu postgres sh "$0" "$@"; fi
  exec su -p -s /bin/sh postgres -- "$0" "$@"
}

# write FILE: replaces it with the standard input, atomically and durably.
write() {
  cat >"$1.new"
  sync "$1.new"
  mv "$1.new" "$1"
  sync "${1%/*}"
}

# The data directory

has_data() { [ -s "$PGDATA/PG_VERSION" ]; }
is_incomplete() { grep -qs "$incomplete" "$PGDATA/PG_VERSION"; }
is_standby() { [ -e "$PGDATA/standby.signal" ]; }
control() { LC_ALL=C pg_controldata -D "$PGDATA" | sed -n "s/^$1: *//p"; }
stored_term() { cat "$PGDATA/meshnode-term" 2>/dev/null || echo 0; }

store_term() {
  [ "$(stored_term)" = "$MESH_TERM" ] || echo "$MESH_TERM" | write "$PGDATA/meshnode-term"
}

# configure CONNINFO STANDBY_NAMES. This file is read last, whichever configuration file the server is given.
# It also takes back an ALTER SYSTEM that could lose commits.
configure() {
  file=$PGDATA/postgresql.auto.conf
  wanted=$(
    sed -E -e '/^(primary_conninfo|synchronous_standby_names|wal_log_hints|hot_standby|fsync|full_page_writes) *=/d' \
      -e "/^synchronous_commit *=/{/'(on|remote_apply)'/!d;}" -e "/^wal_level *= *'minimal'/d" "$file" || true
    printf "%s = '%s'\n" primary_conninfo "$1" synchronous_standby_names "$2" wal_log_hints on hot_standby on
  )
  if [ "$wanted" != "$(cat "$file")" ]; then
    : >"$run/unread"
    printf '%s\n' "$wanted" | write "$file"
  fi
  # A server with no status yet could be ended by the signal, but may have read the old file. A later step tells it.
  [ -e "$run/unread" ] || return 0
  case $(server_status) in ready | standby | starting) kill -HUP "$(server_pid)" && rm "$run/unread" ;; esac
}

become_standby() {
  is_standby || write "$PGDATA/standby.signal" </dev/null
  configure "$1" ''
}

# The server

job() { cat "$run/job" 2>/dev/null || true; }
pid_file_line() { sed -n "$1{s/ *\$//;p;}" "$PGDATA/postmaster.pid" 2>/dev/null || true; }
server_pid() { pid_file_line 1; }
server_status() { pid_file_line 8; }

order() {
  rm -f "$run/stopping"
  echo "$1" >"$run/job"
  echo "$1" >"$run/orders"
}

# The image's entrypoint runs its init scripts against a temporary server, which has no TCP address.
is_up() {
  case $(server_status) in ready | standby) ;; *) return 1 ;; esac
  [ ! -e "$run/initializing" ] || [ -n "$(pid_file_line 6)" ]
}

# within SECONDS COMMAND...: waits until the command succeeds.
within() {
  tries=$(($1 * 50))
  shift
  until "$@"; do
    [ $((tries -= 1)) -gt 0 ] || return 1
    sleep 0.02
  done
}

sql() {
  host=$(pid_file_line 5)
  PGPASSWORD=${POSTGRES_PASSWORD:-} PGOPTIONS='-c statement_timeout=0' psql -XAtqw -F ' ' -v ON_ERROR_STOP=1 \
    -h "${host:-127.0.0.1}" -p "$(pid_file_line 4)" -U "${POSTGRES_USER:-postgres}" -d postgres "$@"
}

is_true() { [ "$(sql -c "select $1")" = t ]; }
is_ready() { [ "$(server_status)" = ready ]; }
has_ended() { [ -z "$(job)" ]; }
has_checkpointed() { has_ended || control 'Database cluster state' | grep -q '^shut down'; }

# A server that was just ordered has no process yet, and the image's entrypoint begins as root.
can_be_stopped() { has_ended || [ -n "$(server_pid)" ] || kill -0 "$(cat "$run/pid")"; }

stop_server() {
  [ "$(job)" = serve ] || return 0
  : >"$run/stopping"
  within 3600 can_be_stopped 2>/dev/null
  pid=$(server_pid)
  if [ -n "$pid" ] && has_data; then
    kill -INT "$pid" || true
    within 3600 has_checkpointed
    # The server would wait for every replica to confirm the end of its log, even for a dead one.
    within 1 has_ended || kill -QUIT "$pid" || true
  else
    kill -KILL "$(cat "$run/pid")" || true
  fi
  within 3600 has_ended
}

# What a session or a role sets for itself is its own choice.
weak_settings="from pg_settings where source in ('configuration file', 'command line') and (
  name in ('fsync', 'full_page_writes') and setting = 'off'
  or name = 'wal_log_hints' and setting = 'off' and not pending_restart
  or name = 'synchronous_commit' and setting not in ('on', 'remote_apply')
  or name = 'wal_level' and setting = 'minimal'
  or name in ('synchronous_standby_names', 'primary_conninfo') and source = 'command line')"

refuse_weak_settings() {
  weak=$(sql -c "select string_agg(name || ' = ' || setting, ', ') $weak_settings")
  # The server may not yet have read what `configure` has written.
  [ -z "$weak" ] || { sleep 0.5 && is_true "not exists (select $weak_settings)"; } ||
    fail "a failover could lose commits with $weak; remove that setting"
}

# The task's main process

find_data_and_programs() {
  previous=''
  for word; do
    [ "$previous" != -D ] || PGDATA=$word
    case $word in */postgres) [ ! -f "$word" ] || PATH=${word%/*}:$PATH ;; esac
    previous=$word
  done
  [ -n "${PGDATA:-}" ] || fail "set PGDATA to the data directory, inside the service's volume"
  case $PGDATA in /*) ;; *) PGDATA=$PWD/$PGDATA ;; esac
  if ! command -v pg_controldata >/dev/null; then
    # Debian keeps each version's programs off the path.
    version=$(head -n 1 "$PGDATA/PG_VERSION" 2>/dev/null || true)
    [ -d "/usr/lib/postgresql/$version/bin" ] || version=$(cd /usr/lib/postgresql && printf '%s\n' * | sort -n | tail -n 1)
    PATH=/usr/lib/postgresql/$version/bin:$PATH
  fi
  export PGDATA PATH
  printf '%s\n' "$PGDATA" "$PATH" >"$run/paths"
}

# Anything else is deleted with the task.
is_in_volume() {
  directory=$(cd "$1" && pwd -P)
  printf '%s\n' "$MESH_REPLICATION_VOLUMES" | while read -r volume; do
    case $directory/ in "$(cd "$volume" && pwd -P)"/*) echo found ;; esac
  done | grep -q found
}

major_version() { postgres -V | sed 's/^[^0-9]*\([0-9]*\).*/\1/'; }

# From version 18 the image's data directory is named after its version, so a new one would look empty.
refuse_other_version() {
  own=$(major_version)
  [ "$own" -ge 13 ] || fail "replication needs PostgreSQL 13 or later, and this is $own"
  set -- "$PGDATA"
  case $PGDATA in */"$own"/docker) has_data || set -- "${PGDATA%/*/*}"/*/docker "${PGDATA%/*/*}" "${PGDATA%/*/*}/data" ;; esac
  for directory; do
    found=$(head -n 1 "$directory/PG_VERSION" 2>/dev/null) || continue
    [ "$found $directory" = "$own $PGDATA" ] ||
      fail "$directory has data of PostgreSQL $found, and this is $own with its data in $PGDATA; replicas must" \
        "match their primary, so dump the database into a new service"
  done
}

read_login_files() {
  if [ -r "${POSTGRES_USER_FILE:-}" ]; then
    POSTGRES_USER=$(cat "$POSTGRES_USER_FILE")
    export POSTGRES_USER
  fi
  if [ -r "${POSTGRES_PASSWORD_FILE:-}" ]; then
    POSTGRES_PASSWORD=$(cat "$POSTGRES_PASSWORD_FILE")
    export POSTGRES_PASSWORD
  fi
}

# A process has no entrypoint to do what the image's does.
initialize() {
  read_login_files
  [ -n "${POSTGRES_PASSWORD:-}" ] || fail "set POSTGRES_PASSWORD, the password of the superuser"
  printf '%s\n' "$POSTGRES_PASSWORD" >"$run/superuser"
  initdb -D "$PGDATA" -U "${POSTGRES_USER:-postgres}" --pwfile="$run/superuser" --auth=scram-sha-256 -E UTF8
  rm "$run/superuser"
  echo 'host all all all scram-sha-256' >>"$PGDATA/pg_hba.conf"
  echo "listen_addresses = '*'" >>"$PGDATA/postgresql.conf"
}

# Prints the flags that a replica needs because its primary has higher limits, as during an update that lowers one.
raised_limits() {
  while [ $# -gt 0 ] && [ "${1#-}" = "$1" ]; do program=${1##*/} && shift; done
  case $program in postgres | docker-entrypoint.sh) ;; *) return 0 ;; esac
  for limit in max_connections max_worker_processes max_wal_senders max_prepared_transactions:max_prepared_xacts \
    max_locks_per_transaction:max_locks_per_xact; do
    needed=$(control "${limit#*:} setting")
    own=$(postgres -C "${limit%:*}" "$@") || continue
    [ "$own" -ge "$needed" ] || echo "--${limit%:*}=$needed"
  done
}

serve() {
  # It may be from another host, and name a process that happens to exist here.
  rm -f "$PGDATA/postmaster.pid"
  [ -z "${MESH_TASK_DIR:-}" ] || export PGPORT="$MESH_REPLICATION_PORT"
  # A replica would offer it to the primary in place of its own.
  ! has_data || unset PGPASSWORD
  { ! is_standby || [ -e "$run/lowering" ] || raised_limits "$@"; } >"$run/raised"
  [ ! -e "$run/lowering" ] || set -- "$@" --hot_standby=off
  while read -r flag; do set -- "$@" "$flag"; done <"$run/raised"
  [ "${1##*/}" = postgres ] || exec "$@"
  has_data || initialize
  program=$1
  shift
  exec "$program" -k "${MESH_TASK_DIR:-/tmp}" "$@"
}

start() {
  [ "$(id -u)" != 0 ] || [ -z "${MESH_TASK_DIR:-}" ] || fail "PostgreSQL does not run as root; set \`user: postgres\`"
  rm -rf "$run"
  mkdir -m 700 "$run"
  find_data_and_programs "$@"
  refuse_other_version
  mkfifo "$run/orders"
  mkdir -p "$PGDATA"
  is_in_volume "$PGDATA" || fail "PGDATA is $PGDATA, which is not in the service's volume; mount the volume there"
  [ "$(id -u)" != 0 ] || chown -R postgres "$run"
  [ "$(id -u)" != 0 ] || find "$PGDATA" ! -user postgres -exec chown -h postgres {} +
  chmod 700 "$PGDATA"
  exec 8<>"$run/orders"
  (exec_as_owner resume)
  trap '(exec_as_owner stop); exit' INT TERM QUIT
  exec 9>"$run/alive"
  flock 9
  while :; do
    read -r ordered <&8 || continue
    if [ "$ordered" != serve ]; then
      (exec_as_owner "run_$ordered") 8<&- 9>&- &
      wait $!
      # A job that could not reach the primary has changed nothing, and is ordered again.
      if ! has_data || ! is_standby; then
        rm "$run/job"
        continue
      fi
      echo serve >"$run/job"
    fi
    (
      (serve "$@") &
      echo $! >"$run/pid"
      status=0
      wait $! || status=$?
      [ -e "$run/stopping" ] || exit $((status ? status : 1))
      rm "$run/job"
    ) 8<&- 9>&- &
    wait $!
  done
}

# A replica starts at once, with no primary. A former primary stays down, so that it writes nothing.
resume() {
  printf '*:*:*:%s:%s\n' $role "$(cat "$MESH_REPLICATION_PASSWORD_FILE")" >"$run/pgpass"
  : >"$run/alive"
  rm -f "$PGDATA/postmaster.pid"
  if has_data && is_standby && ! is_incomplete; then
    configure '' ''
    order serve
  fi
}

# Copying from the primary

conninfo() {
  echo "host=$MESH_PRIMARY_HOST port=$MESH_PRIMARY_PORT user=$role passfile=''$run/pgpass'' connect_timeout=2" \
    "keepalives_idle=5 keepalives_interval=2 keepalives_count=3"
}

# ask_primary OPTION COMMAND: succeeds only if the primary still leads the term in which it was named.
ask_primary() {
  version=$(psql -XAtqw "$source dbname=postgres" -c "select current_setting('server_version_num')::int / 10000
    where trim(E'\n' from pg_read_file('meshnode-term')) = '$MESH_TERM' and not pg_is_in_recovery()") || return
  [ -n "$version" ] || return
  [ "$version" = "$(major_version)" ] || fail "the primary runs PostgreSQL $version, and this is $(major_version)"
  psql -XAtqw "$source $1" -c "$2" >/dev/null
}

order_copy() {
  stop_server
  printf '%s\n' "$MESH_TERM" "$(conninfo | sed "s/''/'/g")" >"$run/source"
  order "$1"
}

read_source() {
  unset PGPASSWORD
  { read -r MESH_TERM && read -r source; } <"$run/source"
}

run_clone() {
  read_source
  if ! ask_primary replication=true IDENTIFY_SYSTEM; then
    sleep 1
    return
  fi
  # pg_rewind may have been interrupted while it replaced the term's file, and a server may outlive its files.
  [ -e "$PGDATA/meshnode-term" ] || is_incomplete || [ -e "$run/pid" ] ||
    [ -z "$(find "$PGDATA/" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name 'meshnode-*')" ] ||
    fail "$PGDATA holds files that are no replica's; check PGDATA"
  echo "meshnode: cloning the primary"
  # PG_VERSION goes first and comes back last, so an interrupted clone counts as empty.
  rm -f "$PGDATA/PG_VERSION"
  store_term
  sync "$PGDATA"
  for tablespace in "$PGDATA"/pg_tblspc/*/; do [ ! -d "$tablespace" ] || find "$tablespace" -mindepth 1 -delete; done
  find "$PGDATA/" -mindepth 1 -maxdepth 1 ! -name lost+found ! -name meshnode-term -exec rm -rf {} +
  new=$PGDATA/meshnode-clone
  pg_basebackup -w -d "$source" -D "$new" --checkpoint=fast --no-manifest
  find "$new" -mindepth 1 -maxdepth 1 ! -name PG_VERSION ! -name lost+found -exec mv {} "$PGDATA/" \;
  become_standby ''
  mv "$new/PG_VERSION" "$PGDATA/"
  rm -r "$new"
  sync "$PGDATA"
  # An idle primary would send nothing, and the replica could not tell that it is up to date.
  ask_primary dbname=postgres checkpoint || true
}

run_rewind() {
  read_source
  # pg_rewind reads the primary's timeline from its last checkpoint.
  if ! ask_primary dbname=postgres checkpoint; then
    sleep 1
    return
  fi
  echo "meshnode: rewinding to the primary's timeline"
  printf '%s\n' "$(major_version)" "$incomplete" | write "$PGDATA/PG_VERSION"
  rm -f "$PGDATA/standby.signal" "$PGDATA/postmaster.pid"
  # If this fails, the copy counts as empty, and is cloned.
  pg_rewind -D "$PGDATA" --source-server="$source dbname=postgres" || return 0
  store_term
  become_standby ''
}

# The steps

position() {
  case $(job) in clone | rewind) echo copying && return ;; esac
  if [ -e "$run/initializing" ]; then
    echo waiting
  elif ! has_data || { has_ended && is_incomplete; }; then
    echo empty
  elif has_ended && ! is_standby; then
    echo "fenced $(stored_term) $(end_of_stopped_log)"
  elif is_up; then
    running_position
  else
    echo "waiting $(stored_term)"
  fi
}

# Just past the start of its last record, or nothing after a crash.
end_of_stopped_log() {
  [ "$(control 'Database cluster state')" = 'shut down' ] || return 0
  lsn=$(control 'Latest checkpoint location')
  echo $(((0x${lsn%/*} << 32) + 0x${lsn#*/} + 1))
}

running_position() {
  names=$(cat "$run/leading" 2>/dev/null || echo none)
  if ! found=$(sql 2>"$run/error" -c "select case
      when pg_is_in_recovery() and (status is distinct from 'streaming' or latest_end_lsn is null) then
        '$(cat "$run/fenced" 2>/dev/null || echo waiting)'
      when exists (select $weak_settings) then 'waiting'
      when not pg_is_in_recovery() then
        case current_setting('synchronous_standby_names') when '$names' then 'primary' else 'waiting' end
      when pg_is_wal_replay_paused() then 'waiting'
      when latest_end_lsn - pg_last_wal_replay_lsn() > $max_lag_bytes then 'catching-up'
      else 'following' end,
      $(stored_term),
      case when pg_is_in_recovery() then pg_last_wal_replay_lsn() else pg_current_wal_flush_lsn() end - '0/0'
    from (select) as one left join pg_stat_wal_receiver on true"); then
    # A server with every connection in use is busy, and no worse than it was.
    if grep -q 'too many clients' "$run/error" && grep -v '^fenced' "$run/position"; then return; fi
    if is_up && ! grep -q 'the database system is\|server closed' "$run/error"; then fail "$(cat "$run/error")"; fi
    found="waiting $(stored_term)"
  elif is_incomplete; then
    major_version | write "$PGDATA/PG_VERSION"
  fi
  case $found in following* | catching-up*)
    rm -f "$run/stalled"
    # `follow` has yet to check its settings.
    [ -e "$run/checked" ] || found="waiting ${found#* }"
    ;;
  esac
  echo "$found" | tee "$run/position"
}

has_stopped_receiving() {
  is_true "current_setting('primary_conninfo') = '' and not exists (select from pg_stat_wal_receiver)"
}

# What a replica has acknowledged counts only once it is replayed, as part of a record may follow.
has_replayed_all() {
  is_true 'pg_last_wal_replay_lsn() >= pg_last_wal_receive_lsn()' && return
  idle="select pg_last_wal_replay_lsn() from pg_stat_activity where wait_event = 'RecoveryRetrieveRetryInterval'"
  before=$(sql -c "$idle")
  [ -n "$before" ] && sql -c 'select pg_reload_conf(), pg_sleep(0.1)' >/dev/null && [ "$(sql -c "$idle")" = "$before" ]
}

fence() {
  cancel_lowering
  if ! has_data || is_incomplete; then
    stop_server
  elif is_standby && ! has_ended; then
    configure '' ''
    { [ ! -e "$run/fenced" ] && is_up; } || return 0
    within 5 has_stopped_receiving || return 0
    if has_replayed_all; then
      echo fenced >"$run/fenced"
    else
      # Readers may be holding the replay up.
      sql -c "select pg_wal_replay_resume(); select pg_terminate_backend(pid) from pg_stat_activity
        where backend_type = 'client backend' and xact_start < now() - interval '1s'" >/dev/null
    fi
  elif is_standby; then
    configure '' ''
    order serve
  else
    # Writes go on during this checkpoint, which leaves little for the one at shutdown.
    ! is_up || sql -c checkpoint || true
    stop_server
  fi
}

# Lets the replicas in, and bounds what the primary keeps for one that is away.
prepare_for_replicas() {
  hba=$(sql -c 'show hba_file')
  if ! grep -q "$role" "$hba"; then
    rules=$(printf "host %s $role all scram-sha-256\n" replication postgres)
    [ -w "$hba" ] || fail "$hba is read-only; add these lines at its top: $rules"
    { echo "$rules" && cat "$hba"; } | write "$hba"
  fi
  sql >/dev/null <<SQL
set synchronous_commit = local;
set log_statement = none;
set log_min_duration_statement = -1;
set log_min_error_statement = panic;
set pg_stat_statements.track_utility = off;
set password_encryption = 'scram-sha-256';
select 'create role $role' where not exists (select from pg_roles where rolname = '$role') \gexec
alter role $role superuser replication login password '$(cat "$MESH_REPLICATION_PASSWORD_FILE")';
select format('alter system set %I = %L', name, wanted) from pg_settings join (values ('wal_keep_size', '1GB'),
  ('wal_retrieve_retry_interval', '250ms'), ('wal_sender_timeout', '15s'), ('wal_receiver_timeout', '15s'))
  as defaults (name, wanted) using (name) where source = 'default' \gexec
select pg_reload_conf();
SQL
}

# A primary with raised limits would impose them on every replica. Only without hot_standby does a replica start with its
# own, and then it takes no connections.
promote_with_own_limits() {
  if [ -s "$run/raised" ]; then
    stop_server
    : >"$run/lowering"
    order serve
  fi
  [ -e "$run/lowering" ] || return 0
  within 2 is_up && { ! is_standby || pg_ctl promote -s -t 2; } && within 2 is_ready && rm "$run/lowering"
}

cancel_lowering() {
  [ -e "$run/lowering" ] || return 0
  stop_server
  rm "$run/lowering"
}

promote() {
  rm -f "$run/leading" "$run/fenced"
  if ! has_data && has_ended; then
    [ "$MESH_INITIALIZE" = true ] || fail "$PGDATA is empty"
    : >"$run/initializing"
    order serve
  fi
  if [ -e "$run/initializing" ]; then
    within 2 is_up || return 0
    rm "$run/initializing"
  fi
  names=''
  [ "$MESH_WAIT_FOR_REPLICA" = false ] || names="ANY 1 (${MESH_REPLICAS:-nobody})"
  store_term
  configure '' "$names"
  ! has_ended || order serve
  within 2 is_up && promote_with_own_limits || return 0
  if [ ! -e "$run/prepared" ] &&
    is_true "setting = 'off' and source <> 'command line' from pg_settings where name = 'wal_log_hints'"; then
    stop_server
    order serve
    within 2 is_up || return 0
  fi
  within 2 is_true "current_setting('synchronous_standby_names') = '$names'" || { refuse_weak_settings && return; }
  refuse_weak_settings
  if [ "$(cat "$run/prepared" 2>/dev/null)" != "$MESH_TERM" ]; then
    ! is_standby || sql -c 'select pg_promote(false)' >/dev/null
    within 2 is_true 'not pg_is_in_recovery()' || return 0
    prepare_for_replicas
    echo "$MESH_TERM" >"$run/prepared"
  fi
  # Running statements start to wait only once the checkpointer has read the setting.
  [ -z "$names" ] || [ ! -e "$run/unprotected" ] || { sql -c checkpoint && rm "$run/unprotected"; }
  [ -n "$names" ] || : >"$run/unprotected"
  echo "$names" >"$run/leading"
}

# The process that replays the log sleeps only when it has none. A server that is not up shows no other progress.
is_replay_idle() {
  grep -ls "^PPid:.$(server_pid)\$" /proc/[0-9]*/status | while read -r status; do
    ! grep -qs startup "${status%/*}/cmdline" || grep -s '^State:' "$status"
  done | grep -q sleeping
}

# A replica that makes no progress, though its primary answers, needs log that the primary no longer has.
is_left_behind() {
  now=$(date +%s) replayed=$(cat "$run/position" 2>/dev/null || true)
  checks=0 checked_at=0 seen=''
  [ ! -e "$run/stalled" ] || read -r checks checked_at seen <"$run/stalled"
  if [ "$checked_at" = 0 ] || [ "$seen" != "$replayed" ]; then
    checks=0
  elif [ "$now" -lt $((checked_at + 5)) ]; then
    return 1
  elif is_replay_idle && source=$(conninfo | sed "s/''/'/g") &&
    (unset PGPASSWORD && ask_primary replication=true IDENTIFY_SYSTEM 2>/dev/null); then
    checks=$((checks + 1))
  else
    checks=0
  fi
  echo "$checks $now $replayed" >"$run/stalled"
  [ $checks -ge 4 ]
}

follow() {
  cancel_lowering
  rm -f "$run/fenced" "$run/leading"
  if is_up && [ ! -e "$run/checked" ]; then
    refuse_weak_settings
    : >"$run/checked"
  fi
  store_term
  become_standby "$(conninfo) application_name=$MESH_COPY"
  # The replay pauses when the primary raises a limit. This ends the server, which restarts with that limit.
  sql -c 'select pg_wal_replay_resume()' >/dev/null 2>&1 || true
  # They may have changed since, and then the next `follow` refuses them.
  ! is_true "exists (select $weak_settings)" 2>/dev/null || rm -f "$run/checked"
  ! has_ended || order serve
  if { is_up || is_incomplete; } && is_left_behind; then
    rm "$run/stalled"
    order_copy clone
  fi
}

rejoin() {
  rm -f "$run/fenced" "$run/leading" "$run/position"
  order_copy "$MESH_REJOIN"
}

step=$1
shift
[ "$step" != start ] || start "$@"

# The image lets only root read these files.
read_login_files
[ "$(id -u)" != 0 ] || exec_as_owner "$step"
case $step in resume | stop) ;; *)
  if [ ! -e "$run/alive" ] || flock -n "$run/alive" true; then
    [ "$step" != position ] || echo waiting
    exit 0
  fi
  ;;
esac
{ read -r PGDATA && read -r PATH; } <"$run/paths"
export PGDATA PATH
umask 077

case $step in
resume | position | run_clone | run_rewind) $step ;;
stop) stop_server ;;
*)
  # A step of a daemon that has died may still be on its way.
  exec 7>"$run/lock"
  flock 7
  [ "$MESH_SEQUENCE" -ge "$(cat "$run/sequence" 2>/dev/null || echo 0)" ] || fail "$step is outdated"
  echo "$MESH_SEQUENCE" >"$run/sequence"
  case $step in clone | rewind) rejoin ;; *) $step ;; esac
  ;;
esac
