# PostgreSQL on three hosts. Clients connect to `db`, which always leads to the primary.
#
#   POSTGRES_PASSWORD=... meshnode deploy examples/postgres/compose.yaml
#   meshnode ps db             shows the primary, and each replica's lag
#   meshnode switchover db     makes a replica the primary
services:
  db:
    image: postgres:17
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?}
    # From version 18, mount it at /var/lib/postgresql.
    volumes: ["db:/var/lib/postgresql/data"]
    deploy: {replicas: 3}
    x-mesh:
      replication: postgres

volumes:
  db:
