services:
  web:
    environment: [BROKEN_PAGE=/pricing]
