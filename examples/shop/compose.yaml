# Behind the ingress, nginx in front of an application that uses Redis and PostgreSQL, all found by name.
#
#   ./make-images          on each host, from its Debian packages
#   meshnode deploy compose.yaml
#   curl -k --connect-to ::ANY-HOST: https://shop.localhost/
#
# With fewer than three hosts, set DB_REPLICAS=1.
# With SHOP_HOST set to a public name that leads to the hosts, it gets a certificate from Let's Encrypt.
name: shop

x-rolling: &rolling
  update_config: {order: start-first, failure_action: rollback, monitor: 1s}
  rollback_config: {monitor: 0s}

services:
  proxy:
    image: shop-nginx
    command: [nginx, -c, /etc/shop/nginx.conf]
    stop_signal: SIGQUIT
    x-mesh:
      ingress:
        - {host: "${SHOP_HOST:-shop.localhost}", port: 80}
    volumes: ["./nginx.conf:/etc/shop/nginx.conf:ro"]
    networks: [front]
    depends_on: [app]
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1/health"]}
    deploy: {replicas: 2, <<: *rolling}

  app:
    image: shop-app
    command: [httpd, -f, -p, "8000", -h, /srv]
    init: true
    environment:
      EDITION: ${EDITION:-first}
      PGPASSWORD: ${DB_PASSWORD:-example}
    volumes: ["./app.sh:/srv/cgi-bin/index.cgi:ro"]
    networks: [front, back]
    depends_on:
      cache: {condition: service_healthy}
      db: {condition: service_healthy}
    healthcheck: {test: [CMD, wget, -qO-, "http://127.0.0.1:8000/"]}
    deploy: {replicas: 3, <<: *rolling}

  cache:
    image: shop-redis
    command: [redis-server, --protected-mode, "no", --save, ""]
    networks: [back]
    healthcheck: {test: [CMD, nc, 127.0.0.1, "6379", -e, "true"]}
    deploy: *rolling

  db:
    image: shop-postgres
    environment:
      POSTGRES_USER: shop
      POSTGRES_PASSWORD: ${DB_PASSWORD:-example}
    volumes: ["./items.sql:/docker-entrypoint-initdb.d/items.sql:ro", "data:/var/lib/postgresql"]
    networks: [back]
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, shop]}
    # A copy on each of three hosts. `db` leads to the primary, and no commit is lost when one dies.
    deploy: {replicas: "${DB_REPLICAS:-3}", update_config: {monitor: 1s}}
    x-mesh:
      replication: postgres

networks:
  front:
  back: {internal: true}

volumes:
  data:
