# A site with one visitor a second, and a release of it that passes its health check but fails one
# page of ten. It is rolled back before any visitor sees that. It needs only Rust.
#
#   meshnode dev examples/bad-release/compose.yaml --then examples/bad-release/broken.yaml
services:
  web:
    runtime: process
    command: sh -c 'rustc --edition 2024 site.rs && exec ./site serve'
    configs: &source [{source: site, target: site.rs}]
    environment: &toolchain [PATH, HOME, RUSTUP_HOME, RUSTUP_TOOLCHAIN]
    healthcheck: {test: test -e ready}
    ports: [{published: 8070, target: 80, app_protocol: http}]
    deploy:
      replicas: 3
      update_config: {order: start-first, monitor: 1s}
    x-mesh:
      replay_requests: true
      policies:
        judge: regression-guard

  visitors:
    runtime: process
    command: sh -c 'rustc --edition 2024 site.rs && exec ./site visit'
    configs: *source
    environment: *toolchain
    healthcheck: {test: test -e ready}
    depends_on:
      web: {condition: service_healthy}
    deploy:
      update_config: {monitor: 2s}

configs:
  site: {file: ./site.rs}
