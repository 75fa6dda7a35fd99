# The same policy with no compiler: meshnode policy simulate rules.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    deploy: {replicas: 4}
    x-mesh:
      policies:
        on-failure:
          module: rules
          settings:
            rules:
              - {if: exit_status == 78, action: rollback, reason: "Invalid configuration: {{output}}"}
              - if: output.contains("Address already in use") && earlier_failures.filter(it, it.slot == slot).size() < 2
                action: retry
                reason: The task's port was in use
              - {if: failed == 1, action: accept, reason: Tolerating one failure}
              - {action: rollback, reason: "{{failed}} slots have failed"}
