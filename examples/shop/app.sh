#!/bin/sh
# One request: it counts the visit in Redis, and asks PostgreSQL what is on sale.
if [ "$EDITION" != broken ] &&
  visits=$(printf 'INCR visits\r\nQUIT\r\n' | nc cache 6379 | tr -cd 0-9) && [ -n "$visits" ] &&
  item=$(psql -h db -U shop -Atc 'SELECT name FROM items'); then
  printf 'Content-Type: text/plain\r\n\r\n'
  echo "$EDITION edition, slot $MESH_SLOT: $item for visitor $visits"
else
  printf 'Status: 500 Internal Server Error\r\n\r\n'
fi
