steps:
  - deploy: {exit: 78, output: DATABASE_URL is not set}
  - expect: {outcome: rolled-back, says: "Invalid configuration: DATABASE_URL is not set"}
  - deploy: {exit: 1}
  - expect: {outcome: rolled-back, says: 2 slots have failed}
  - deploy: {exit: 1, times: 1, output: Address already in use}
  - expect: {outcome: completed, healthy: 4, says: port was in use}
  - deploy: {exit: 1, slots: [2]}
  - expect: {outcome: completed, says: Tolerating one failure}
