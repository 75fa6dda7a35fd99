# meshnode policy simulate compose.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    x-mesh:
      policies: {cleanup: ./policy.wasm}
