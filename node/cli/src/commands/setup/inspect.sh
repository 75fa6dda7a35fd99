#!/bin/sh
# Prints what `meshnode setup` needs to know of a host, as KEY=VALUE lines. It changes nothing.
has() { command -v "$1" >/dev/null; }
echo "architecture=$(uname -m)"
echo "hostname=$(uname -n)"
echo "boot_id=$(cat /proc/sys/kernel/random/boot_id)"
if [ -d /run/systemd/system ]; then echo has=systemd; fi
for program in apt-get dnf dockerd podman nft ss restic; do
  if has $program; then echo "has=$program"; fi
done
if has ufw && LC_ALL=C ufw status | grep -q '^Status: active'; then echo firewall=ufw; fi
if has firewall-cmd && firewall-cmd --state >/dev/null 2>&1; then echo firewall=firewalld; fi
if has ip; then
  ip -o address show scope global up | while read -r _ interface _ address _; do
    case $interface in docker* | br-* | virbr* | podman* | meshnode*) ;; *) echo "address=$address" ;; esac
  done
fi

if [ -x /usr/bin/meshnode ]; then echo "program=$(sha256sum /usr/bin/meshnode | cut -d ' ' -f 1)"; fi
directory=$(sed -n 's/^MESHNODE_DATA_DIR=//p' /etc/default/meshnode 2>/dev/null | tail -n 1 | tr -d "\"'")
export MESHNODE_DATA_DIR="${directory:-/var/lib/meshnode}"
echo "data_directory=$MESHNODE_DATA_DIR"
if [ -e /var/lib/meshnode-setup ]; then
  echo has=failed-start
elif [ -e "$MESHNODE_DATA_DIR/catalog.redb" ]; then
  echo has=store
fi
if has meshnode && meshnode request GET caller >/dev/null 2>&1; then
  echo "caller=$(meshnode request GET caller | tr -d '\n')"
  echo "nodes=$(meshnode nodes --json 2>/dev/null | tr -d '\n')"
fi
