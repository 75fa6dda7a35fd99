steps:
  - load: {routes: 100}
  - wait: 3s
  - deploy: {status: 404, routes: [/page-42]}
