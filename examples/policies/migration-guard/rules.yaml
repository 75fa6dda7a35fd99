# The same policy with no compiler: meshnode policy simulate rules.yaml --scenario test.yaml
services:
  migrate:
    image: shop:1
    command: migrate
  web:
    image: shop:1
    depends_on:
      migrate: {condition: service_completed_successfully}
    deploy: {replicas: 3}
    x-mesh:
      policies:
        on-failure:
          module: rules
          settings:
            rules:
              - if: context.rollout.release.exists(it, it.one_shot && (it.ran || it.failed > 0))
                action: abort
                reason: >-
                  {{context.rollout.release.filter(it, it.one_shot).map(it, it.service)}} has run since
                  revision {{context.rollout.previous.number}}, so a rollback may be unsafe
              - {action: rollback, reason: No migration has run}
