standby_age: 1h
steps:
  - lose
  - wait: 10m
