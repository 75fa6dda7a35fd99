# meshnode policy simulate compose.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    secrets: [password]
    deploy: {replicas: 3}
    x-mesh:
      policies: {pace: ./policy.wasm}
secrets:
  password: {external: true}
