steps:
  - deploy: {latency: 200ms}
