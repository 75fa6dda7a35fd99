# shellcheck shell=sh
# A recipe without a database: a copy is its state and its term. Files in $FAULTS make it misbehave.
set -eu
become() { echo "$*" >data/new && mv data/new data/copy; }
[ -e data/copy ] || become empty 0
read -r state term <data/copy
offset=1000
if [ "$state" = following ] && [ -e "$FAULTS/behind" ]; then offset=700; fi
case $1 in
position) echo "$state $term $offset" ;;
fence) [ "$state" = empty ] || become fenced "$term" ;;
promote) [ ! -e "$FAULTS/unpromotable" ] && become primary "$MESH_TERM" ;;
follow | rejoin) become following "$MESH_TERM" ;;
esac
