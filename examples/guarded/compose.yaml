# A service whose updates are guarded by a policy of its own, from ../policies/rust.
#
#   meshnode dev examples/guarded/compose.yaml
#   WORK=false meshnode deploy examples/guarded/compose.yaml   rolled back at the second failure
#   meshnode why worker
services:
  worker:
    runtime: process
    command: ${WORK:-sleep 86400}
    deploy:
      replicas: 4
      update_config: {monitor: 1s}
      rollback_config: {monitor: 1s}
    x-mesh:
      policies:
        on-failure: ../policies/two-strikes.wasm
