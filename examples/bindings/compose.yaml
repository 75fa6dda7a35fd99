# PostgreSQL from Debian's `postgresql` package, with a user and a database for each consumer.
# Run it as root, so that the server can run as `postgres`:
#
#   meshnode dev examples/bindings/compose.yaml
#   meshnode rm db             refused: orders and billing use it
#   meshnode rm billing        stops billing, and then drops its user
#   meshnode rm db --cascade   stops orders, drops its user, and then stops the server
x-consumer: &consumer
  runtime: process
  # psql finds PGUSER, PGPASSWORD and the rest in what `bind` printed.
  command: [sh, -c, "while psql -Atc \"select 'I am ' || current_user\"; do sleep 5; done"]
  depends_on:
    db: {condition: service_healthy}
  x-mesh:
    # The server listens on its host's loopback only.
    placement: {with: [db]}

services:
  db:
    runtime: process
    user: postgres
    command: ./db.sh serve
    ports: [{published: 5544, mode: host}]
    stop_signal: SIGINT
    volumes: ["data:data"]
    configs: [{source: script, target: db.sh, mode: 0555}]
    healthcheck:
      test: [CMD, ./db.sh, ready]
    x-mesh:
      bindings:
        bind: [./db.sh, bind]
        unbind: [./db.sh, unbind]

  orders: *consumer
  billing: *consumer

volumes:
  data:

configs:
  script:
    file: db.sh
