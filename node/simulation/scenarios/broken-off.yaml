steps:
  - load: {routes: 10, scanners: 0.05}
  - wait: 3s
  - deploy: {status: broken}
