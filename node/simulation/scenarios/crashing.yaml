steps:
  - deploy: {exit: 1, output: it cannot start}
