steps:
  - deploy: {errors: 0.33}
