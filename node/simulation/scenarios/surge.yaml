steps:
  - wait: 30s
  - load: {requests: 2000}
  - wait: 1m
  - load: {requests: 200}
  - wait: 6m
