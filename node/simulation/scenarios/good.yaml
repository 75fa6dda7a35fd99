steps:
  - deploy: {}
