steps:
  - load: {routes: 10, scanners: 0.05}
  - wait: 3s
  - deploy: {warm_up: {requests: 60, latency: 150ms}}
