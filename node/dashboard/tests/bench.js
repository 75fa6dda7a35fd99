// How soon each page is usable with 1,000 services, and what it costs the nodes while it is open.
//
// `MESHNODE_PROGRAM=... node tests/bench.js`

import { readFileSync } from "node:fs";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { browse, idle, startMesh, until } from "./harness.js";

const SERVICES = 1_000;
const SECONDS = 45;
const LOADS = 5;
const PAGES = [
  ["", "s1"],
  ["services/shop/web", "web.3"],
  ["rollouts/shop/web", "slot 3"],
  ["nodes", "node-3"],
];

async function percentOfACore(pids) {
  const ticks = (pid) => readFileSync(`/proc/${pid}/stat`, "utf8").split(") ")[1].split(" ").slice(11, 13).map(Number);
  const used = () => pids.flatMap(ticks).reduce((a, b) => a + b);
  const before = used();
  await sleep(SECONDS * 1_000);
  return (used() - before) / SECONDS;
}

test("a large mesh", async (t) => {
  const mesh = await startMesh(t, { web: { ...idle, scale: 3 } });
  await mesh.deploy(
    Object.fromEntries(Array.from({ length: SERVICES - 1 }, (_, at) => [`s${at}`, idle])),
    "--timeout 10m",
  );
  await until("all is at rest", async () => (await mesh.json("ls")).every((it) => it.state === "running"));
  const page = await browse(t, mesh.address);
  await page.goto("about:blank");
  await sleep(20_000);
  const rest = await percentOfACore(mesh.pids);
  console.log(`no page: ${rest.toFixed(2)}% of a core, for the three nodes together`);
  for (const [path, text] of PAGES) {
    const times = [];
    for (let load = 0; load < LOADS; load++) {
      await page.goto("about:blank");
      await sleep(1_500);
      await page.goto(`${mesh.address}#/${path}`, { waitUntil: "commit" });
      const shown = await page.waitForFunction(
        (text) => document.querySelector("main")?.textContent.includes(text) && performance.now(),
        text,
      );
      times.push(Math.round(await shown.jsonValue()));
    }
    await sleep(5_000);
    const cost = (await percentOfACore(mesh.pids)) - rest;
    console.log(
      `/${path}: usable after ${times.sort((a, b) => a - b).join(", ")} ms; adds ${cost.toFixed(2)}% of a core`,
    );
  }
});
