// A task for the tests: `serve` answers requests, and `visit` sends them to `web`.
// After a request for /break, every answer is a 500.

import { writeFileSync } from "node:fs";
import { createServer } from "node:http";

const { PORT, FAIL_EVERY, GREETING, SITE } = process.env;
if (process.argv[2] === "serve") {
  let [count, failEvery] = [0, Number(FAIL_EVERY)];
  const server = createServer((request, response) => {
    if (request.url === "/break") failEvery = 1;
    response.statusCode = ++count % failEvery === 0 ? 500 : 200;
    response.end("hello");
  });
  server.listen(Number(PORT), () => {
    console.log(`listening\n${GREETING}`);
    writeFileSync("ready", "");
  });
} else {
  const visit = () => fetch(SITE).then((response) => response.text());
  setInterval(() => visit().catch(() => {}), 20);
}
