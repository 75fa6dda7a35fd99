#!/bin/sh
# The `redis` recipe, for Redis 6.2 and later, and Valkey. Their replication is asynchronous.
#
# The server always starts as a replica of nothing. So one that restarts empty can never wipe its replicas.
set -eu

run=${MESH_TASK_DIR:-/dev/shm}/.meshnode-$MESH_TASK
user=meshnode_replication
nowhere='0.0.0.0 0'
password=$(cat "$MESH_REPLICATION_PASSWORD_FILE")

fail() {
  echo "meshnode: $*" >&2
  exit 1
}

start() {
  rm -rf "$run"
  # The image's entrypoint changes to another user, which has to read the file.
  mkdir -m 711 "$run"
  printf '%s\n' "user $user on >$password ~* &* +@all" "masteruser $user" "masterauth $password" \
    "replicaof $nowhere" "port $MESH_REPLICATION_PORT" >"$run/redis.conf"
  chmod 644 "$run/redis.conf"
  exec "$@" --include "$run/redis.conf"
}

ask() {
  REDISCLI_AUTH=$password "$client" -e --raw -p "$MESH_REPLICATION_PORT" --user $user "$@"
}

tell() { ask "$@" >"$run/answer" || fail "$(cat "$run/answer")"; }
read_info() { info=$(ask info 2>/dev/null | tr -d '\r'); }
field() { printf '%s\n' "$info" | sed -n "s/^$1://p"; }
is_up() { read_info && [ "$(field loading)" = 0 ]; }
term_file() { echo "$(ask config get dir | tail -n 1)/meshnode-term"; }
stored_term() { cat "$(term_file)" 2>/dev/null || echo 0; }

# Anything else is deleted with the task.
is_in_volume() {
  directory=$(cd "$1" && pwd -P)
  printf '%s\n' "$MESH_REPLICATION_VOLUMES" | while read -r volume; do
    case $directory/ in "$(cd "$volume" && pwd -P)"/*) echo found ;; esac
  done | grep -q found
}

store_term() {
  data=$(ask config get dir | tail -n 1)
  is_in_volume "$data" || fail "Redis saves in $data, which is not in the service's volume; add \`--dir\` to the command"
  [ "$(stored_term)" != "$MESH_TERM" ] || return 0
  file=$(term_file)
  echo "$MESH_TERM" >"$file.new"
  sync "$file.new"
  mv "$file.new" "$file"
}

position() {
  is_up || { echo waiting && return; }
  case $(field role):$(field master_port):$(field master_link_status):$(field master_sync_in_progress) in
  master:*) state=primary ;;
  *:up:*) state=following ;;
  *:1) state=catching-up ;;
  *:0:*:*) state=fenced ;;
  *) state=waiting ;;
  esac
  case $state in primary | following) : >"$run/synced" ;; esac
  if [ $state = fenced ] && [ ! -e "$run/synced" ] && [ -z "$(field 'db[0-9]*')" ]; then
    echo empty
  else
    echo "$state $(stored_term) $(field master_repl_offset)"
  fi
}

has_sent_all() {
  read_info
  ! field 'slave[0-9]*' | grep -qv "offset=$(field master_repl_offset),"
}

fence() {
  if [ "$(field role)" = master ]; then
    # The paused writes are refused once this is a replica.
    tell client pause 3000 write
    tries=25
    until has_sent_all || [ $((tries -= 1)) = 0 ]; do
      ask wait 1 20 >/dev/null
      sleep 0.02
    done
  fi
  # shellcheck disable=SC2086
  tell replicaof $nowhere
  tell client unpause
}

promote() {
  store_term
  tell replicaof no one
}

# Redis finds out by itself whether it needs a full copy.
follow() {
  store_term
  tell replicaof "$MESH_PRIMARY_HOST" "$MESH_PRIMARY_PORT"
}

step=$1
shift
[ "$step" != start ] || start "$@"
client=$(command -v redis-cli || command -v valkey-cli) || fail "the task has no redis-cli"
if [ "$step" = position ]; then
  position
elif is_up; then
  # A step of a daemon that has died may still be on its way.
  exec 7>"$run/lock"
  flock 7
  [ "$MESH_SEQUENCE" -ge "$(cat "$run/sequence" 2>/dev/null || echo 0)" ] || fail "$step is outdated"
  echo "$MESH_SEQUENCE" >"$run/sequence"
  case $step in clone | rewind) follow ;; *) $step ;; esac
fi
