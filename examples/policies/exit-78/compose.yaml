# meshnode policy simulate compose.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    deploy: {replicas: 4}
    x-mesh:
      policies: {on-failure: ./policy.wasm}
