# The same with Debian's `postgresql` package, as processes. The nodes must run as root, so that the server can run
# as `postgres`. Port 15432 of every node leads to the primary.
#
#   POSTGRES_PASSWORD=... meshnode deploy examples/postgres/processes.yaml
#   psql -h ANY-NODE -p 15432 -U postgres
services:
  db:
    runtime: process
    user: postgres
    command: [postgres]
    environment:
      PGDATA: data/pg
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    ports: ["15432:5432"]
    volumes: ["db:data"]
    deploy: {replicas: 3}
    x-mesh:
      replication: postgres

volumes:
  db:
