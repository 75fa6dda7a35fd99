steps:
  - lose
  - wait: 2m
  - return
  - wait: 1m
