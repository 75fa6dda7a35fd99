# meshnode policy simulate compose.yaml --scenario test.yaml --default admit=./policy.wasm --settings '{"mib": 1024}'
services:
  web:
    image: shop:1
    deploy:
      replicas: 2
      resources: {limits: {memory: 256M}}
