# Six greeters spread over the mesh, after a job that prepares for them. It needs only a shell.
#
#   meshnode dev examples/hello/compose.yaml
#
# Then, in another terminal:
#
#   GREETING=hi meshnode deploy examples/hello/compose.yaml      a rolling update
#   GREETING=crash meshnode deploy examples/hello/compose.yaml   one that is rolled back
services:
  prepare:
    runtime: process
    command: echo ready to greet
    restart: "no"

  greeter:
    runtime: process
    command:
      - sh
      - -c
      - |
        if [ "$$GREETING" = crash ]; then echo "invalid greeting" >&2; exit 1; fi
        touch ready
        while true; do echo "$$GREETING from $$MESH_NODE"; sleep 10; done
    environment:
      GREETING: ${GREETING:-hello}
    healthcheck:
      test: [CMD, test, -e, ready]
      interval: 5s
    depends_on:
      prepare: {condition: service_completed_successfully}
    deploy:
      replicas: 6
      update_config: {parallelism: 2, monitor: 1s, failure_action: rollback}
      rollback_config: {monitor: 1s}
