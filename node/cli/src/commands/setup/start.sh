#!/bin/sh
# Starts the node, with $settings added to its settings. $token is kept only until it has joined.
# shellcheck disable=SC2154 # The caller sets the variables.
file=/etc/default/meshnode
umask 077
# set_all LINES: replaces the settings that LINES name. One with no value is removed.
set_all() {
  touch $file
  chmod 600 $file
  while IFS= read -r line; do
    sed -i "/^${line%%=*}=/d" $file
    case $line in *=?*) printf '%s\n' "$line" >>$file ;; esac
  done <<END
$1
END
}
trap 'set_all MESHNODE_TOKEN=' EXIT
set_all "$settings
MESHNODE_TOKEN=$token"

# Marks what a failed start leaves in the data directory as no node that anyone could miss.
touch /var/lib/meshnode-setup
since=$(date +@%s)
if ! systemctl restart meshnode.service 2>/dev/null; then
  # It would try again every second.
  systemctl stop meshnode.service
  journalctl --since "$since" --identifier meshnode --output cat --lines 3 --quiet >&2
  exit 1
fi
