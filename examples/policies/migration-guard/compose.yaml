# meshnode policy simulate compose.yaml --scenario test.yaml
services:
  migrate:
    image: shop:1
    command: migrate
  web:
    image: shop:1
    depends_on:
      migrate: {condition: service_completed_successfully}
    deploy: {replicas: 3}
    x-mesh:
      policies: {on-failure: ./policy.wasm}
