services:
  web:
    environment: [FAIL_EVERY=3]
