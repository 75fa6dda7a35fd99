steps:
  - load: {routes: [/, /app.3f9a1c.js]}
  - wait: 3s
  - deploy: {status: 404, routes: [/app.3f9a1c.js]}
