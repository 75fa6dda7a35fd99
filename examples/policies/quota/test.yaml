steps:
  - scale: 4
  - expect: {replicas: 4}
  - scale: 5
  - expect: {outcome: denied, replicas: 4, says: "would have 1280 MiB, of a quota of 1024"}
