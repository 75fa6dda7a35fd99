steps:
  - lose
  - wait: 10m
