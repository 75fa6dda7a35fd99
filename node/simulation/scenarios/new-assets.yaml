steps:
  - load: {routes: [/, /app.3f9a1c.js, /app.77be02.js]}
  - wait: 3s
  - deploy: {status: 404, routes: [/app.3f9a1c.js]}
