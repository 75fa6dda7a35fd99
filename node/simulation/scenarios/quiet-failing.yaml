steps:
  - load: {routes: 10}
  - wait: 3s
  - load: {requests: 1}
  - deploy: {status: 500, routes: [/page-7]}
