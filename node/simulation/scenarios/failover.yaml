standby_age: 10s
steps:
  - lose
  - wait: 10m
