steps:
  - load: {routes: 10}
  - wait: 3s
  - load: {requests: 1}
  - deploy
