steps:
  - deploy: {exit: 78, output: DATABASE_URL is not set}
  - expect: {outcome: rolled-back, says: "its configuration is wrong: DATABASE_URL is not set"}
  - deploy: {exit: 1}
  - expect: {outcome: rolled-back, says: 2 slots have failed}
  - deploy: {exit: 1, times: 1, output: Address already in use}
  - expect: {outcome: completed, healthy: 4, says: its port was taken}
  - deploy: {exit: 1, slots: [2]}
  - expect: {outcome: completed, says: one failure is tolerated}
