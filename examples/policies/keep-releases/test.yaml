steps:
  - deploy: {labels: {release: "1.0"}}
  - deploy: {}
  - deploy: {}
  - expect: {revisions: [2, 4], says: Keeping release 1.0}
