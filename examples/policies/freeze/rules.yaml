# The same policy with no compiler: meshnode policy simulate rules.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    secrets: [password]
    deploy: {replicas: 3}
    x-mesh:
      policies:
        pace:
          module: rules
          settings:
            rules:
              - if: "!(context.rollout.trigger in ['secret', 'undo']) && !resumed && steps_taken == 0"
                action: pause
                reason: Changes are frozen, and {{context.rollout.actor}} changed {{context.rollout.revision.changes}}
secrets:
  password: {external: true}
