steps:
  - deploy: {exit: 1}
  - expect: {outcome: rolled-back}
  - deploy: {exit: 1, with: [migrate]}
  - expect: {outcome: aborted, says: migrate has run since revision 1}
  - undo
  - expect: {outcome: completed}
