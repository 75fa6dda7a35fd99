# The same policy with no compiler: meshnode policy simulate rules.yaml --scenario test.yaml
services:
  web:
    image: shop:1
    x-mesh:
      policies:
        cleanup:
          module: rules
          settings:
            rules:
              - {if: details.labels == null, action: preserve, reason: The revision's labels were not recorded}
              - if: details.labels.exists(it, it.key == "release")
                action: preserve
                reason: Keeping release {{details.labels.filter(it, it.key == "release")[0].value}}
              - {action: delete, reason: The revision has no `release` label}
