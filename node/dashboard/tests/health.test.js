// The verdict on health, and the history. They share a mesh, because both take a minute to show.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browse, checkAccessibility, freePort, idle, region, sees, site, startMesh, until } from "./harness.js";

const OUTPUT = "no `table` <b>here</b>";
const crashing = (seconds) => ({
  runtime: "process",
  command: ["sh", "-c", `echo '${OUTPUT}'; sleep ${seconds}; exit 1`],
});
const notice = (page, name) => page.locator(".notices li", { hasText: `shop/${name} is` });
const figure = (page, title) => page.locator("figure", { has: page.locator("figcaption", { hasText: title }) });

test("crash loops are problems, and the history shows what happened", async (t) => {
  const port = await freePort();
  const web = (EDITION) => ({
    ...site("serve"),
    environment: { EDITION, FAIL_EVERY: "10" },
    ports: [{ published: port, target: 80, app_protocol: "http" }],
    deploy: idle.deploy,
  });
  const visitors = { ...site("visit"), environment: { SITE: `http://127.0.0.1:${port}` }, deploy: idle.deploy };
  const mesh = await startMesh(t, { web: web("one"), visitors, slow: { ...crashing(11), deploy: idle.deploy } });
  const page = await browse(t, mesh.address);
  const slow = async () => (await mesh.json("inspect slow")).tasks[0];

  await t.test("a task that crashes every 11 s is a problem between its crashes too", async () => {
    await until("it runs after three failures", async () => {
      const { restarts, state } = await slow();
      return restarts >= 3 && state === "running";
    });
    await sees(notice(page, "slow"), "keeps failing");
    const { restarts } = await slow();
    await until("it has crashed again", async () => {
      assert.equal(await page.locator("h1").innerText(), "1 problem");
      return (await slow()).restarts > restarts;
    });
    await sees(notice(page, "slow"), /with \d+ restarts/);
    await sees(notice(page, "slow").locator("pre"), OUTPUT);
  });

  await t.test("so are a new service that never stays up, and one that fits nowhere", async () => {
    const nowhere = { ...idle, deploy: { placement: { constraints: ["node.labels.disk == ssd"] } } };
    await mesh.deploy({ web: web("two"), quick: crashing(1), nowhere });
    await sees(notice(page, "nowhere"), "fits on no node");
    await sees(notice(page, "quick"), /keeps failing.*exited with status 1/);
    await sees(notice(page, "quick").locator("pre"), OUTPUT);
    await sees(region(page, "Services").getByRole("row", { name: "nowhere" }), "down");
    await checkAccessibility(page);
    await notice(page, "nowhere").getByRole("link").click();
    await sees(page.locator(".notices"), "The service is down");
    assert.equal(await page.locator(".heading .good").count(), 0);
  });

  await t.test("the charts show the last hour, with a deploy marked", async () => {
    const recorded = async (service, key) => {
      const steps = JSON.parse(
        await mesh.run(`request GET history?since=${Date.now() - 600_000}&service=shop/${service}`),
      );
      return steps.some((it) => it[key] > 0);
    };
    await until("a minute is recorded", async () => (await recorded("web", "errors")) && recorded("slow", "restarts"));
    await page.goto(`${mesh.address}#/services/shop/web`);
    await page.getByRole("button", { name: "1 hour" }).click();
    await page.reload();
    await sees(figure(page, "Requests"), /peak [1-9].*\/min/);
    await sees(figure(page, "Errors"), /peak [1-9].*%/);
    await sees(figure(page, "Memory").locator(".plot"), /^\d\d:\d\d$/);
    await sees(page.getByRole("group", { name: "Marks" }), /deploy .*revision 2/);
    assert((await figure(page, "Errors").locator("line.mark").count()) > 0);
    await checkAccessibility(page);

    await page.goto(`${mesh.address}#/services/shop/slow?range=12h`);
    await sees(figure(page, "Restarts"), /peak [1-9]/);
    await page.goto(`${mesh.address}#/nodes/node-1`);
    for (const title of ["CPU", "Memory", "Disk"]) await sees(figure(page, title), /of [1-9]/);
    await checkAccessibility(page);
  });
});

test("what is unknown is never shown as well, or as zero", async (t) => {
  const mesh = await startMesh(t, { web: idle });
  const page = await browse(t, mesh.address);
  await sees(page, "No problems");

  // As a node of the previous version answers.
  const services = (await mesh.json("ls")).map((it) => ({ ...it, health: undefined }));
  await page.route(/\/v1\/services(\?|$)/, (route) => route.fulfill({ json: services }));
  await sees(page, "State unknown");
  await sees(page.locator(".notices"), "shop/web has unknown health");

  const [MINUTE, now] = [60_000, Date.now()];
  const step = (minutesAgo, cpu) => {
    const at = new Date(now - (now % MINUTE) - minutesAgo * MINUTE).toISOString();
    return { at, seconds: 60, cpu, marks: [] };
  };
  const json = [step(40, 0.5), step(39, 0.5), step(38, null), step(37, 0.25), step(20, 0.25)];
  let asked = 0;
  await page.route("**/v1/history?*", (route) => ++asked && route.fulfill({ json, headers: { "mesh-stale": "true" } }));
  await page.clock.install();
  await page.goto(`${mesh.address}#/services/shop/web?range=1h`);
  await sees(page, "This history is incomplete");
  await sees(figure(page, "Memory"), "no data");
  const cpu = figure(page, "CPU");
  assert.equal((await cpu.locator("path").first().getAttribute("d")).match(/M/g).length, 3);
  assert.equal(await cpu.locator("b").innerText(), "–");
  const { width } = await cpu.locator(".plot").boundingBox();
  await cpu.locator(".plot").hover({ position: { x: (width * 20.5) / 60, y: 40 } });
  await sees(cpu.locator("b"), "50%");

  await page.clock.fastForward(30_000);
  await page.getByRole("button", { name: "Scale" }).click();
  await sees(page, "The service has 1 replica");
  assert.equal(asked, 1);
  await page.clock.fastForward(31_000);
  await until("the history is read again", () => asked === 2);
});
