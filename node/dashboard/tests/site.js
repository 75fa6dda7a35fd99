// A task for the tests: `serve` answers requests, and `visit` sends them to `web`.

import { createServer } from "node:http";

const { PORT, FAIL_EVERY, GREETING, SITE } = process.env;
if (process.argv[2] === "serve") {
  let count = 0;
  const server = createServer((_, response) => {
    response.statusCode = ++count % Number(FAIL_EVERY) === 0 ? 500 : 200;
    response.end("hello");
  });
  server.listen(Number(PORT), () => console.log(`listening\n${GREETING}`));
} else {
  const visit = () => fetch(SITE).then((response) => response.text());
  setInterval(() => visit().catch(() => {}), 20);
}
