steps:
  - secret: password
  - expect: {outcome: completed}
  - deploy: {environment: {COLOUR: blue}}
  - expect: {outcome: paused, says: "Changes are frozen, and you@simulation changed environment.COLOUR"}
  - resume
  - expect: {outcome: completed}
