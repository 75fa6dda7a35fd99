import assert from "node:assert/strict";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";
import { act, browse, checkAccessibility, freePort, idle, region, sees, site, startMesh, until } from "./harness.js";

const MARKUP = '<img src=x onerror="document.title=1"><b id=planted>';

function shop(port, environment = {}) {
  const web = {
    ...site("serve"),
    environment: { GREETING: MARKUP, ...environment },
    ports: [{ published: port, target: 80, app_protocol: "http" }],
    depends_on: ["db"],
    deploy: { replicas: 3, update_config: { order: "start-first", monitor: "1s" } },
    "x-mesh": { policies: { judge: "regression-guard" } },
  };
  return {
    db: idle,
    web,
    visitors: { ...site("visit"), environment: { SITE: `http://127.0.0.1:${port}` }, depends_on: ["web"] },
  };
}

test("a bad release is watched, explained, and replayed with another policy", async (t) => {
  const port = await freePort();
  const mesh = await startMesh(t, shop(port));
  const page = await browse(t, mesh.address);
  await sees(page, "No problems");
  await checkAccessibility(page);

  await region(page, "Services").getByRole("link", { name: "web" }).click();
  await sees(region(page, "Slots"), "web.3");
  await sees(region(page, "Addresses"), String(port));
  await sees(page.getByRole("list", { name: "Needs", exact: true }), "shop/db");
  await sees(page.getByRole("list", { name: "Needed by" }), "shop/visitors");
  await sees(page.locator("figure", { hasText: "Requests" }), /peak [1-9]/);
  await page.getByLabel("Filter the logs").fill("onerror");
  await region(page, "Logs").getByText("listening").first().waitFor({ state: "detached" });
  await sees(region(page, "Logs"), MARKUP);
  assert.equal(await page.locator("#planted").count(), 0);
  await checkAccessibility(page);

  await page.locator(".lead").getByRole("link", { name: "rollout of revision 1" }).click();
  await mesh.deploy(shop(port, { FAIL_EVERY: "3" }));
  await sees(page, "Rollout rolled back");
  await sees(region(page, "What changed"), "environment.FAIL_EVERY");
  const changed = region(page, "What changed");
  await sees(changed, "(hidden)");
  await changed.getByRole("button", { name: "Show environment values" }).click();
  await changed.getByRole("cell", { name: "3", exact: true }).waitFor();
  await changed.getByRole("button", { name: "Hide environment values" }).click();
  await sees(changed, "(hidden)");
  await sees(region(page, "Evidence"), "New: revision 2");
  await checkAccessibility(page);

  await page.getByRole("link", { name: "judge: rollback" }).click();
  await page.reload();
  await sees(region(page, "Answer"), "regression-guard answers");
  await sees(region(page, "Question"), "silent");
  await page.getByLabel("Policy", { exact: false }).and(page.locator("select")).selectOption("regression-guard");
  await page.getByRole("button", { name: "Ask" }).click();
  await sees(page, "same decision");
  await page.getByLabel("Settings").fill('{"false_alarms": 1e-200}');
  await page.keyboard.press("Enter");
  await sees(page, "different decision");
  await checkAccessibility(page);

  await page.getByRole("link", { name: "Overview" }).first().click();
  await sees(region(page, "Services"), "rolled back");
});

test("each change shows what it will do and its command, and then does it", async (t) => {
  const slow = (edition) => ({
    db: idle,
    web: {
      ...idle,
      environment: { edition },
      depends_on: ["db"],
      deploy: { replicas: 2, update_config: { delay: "1h", monitor: "0s" }, rollback_config: { monitor: "0s" } },
    },
  });
  const mesh = await startMesh(t, slow("one"));
  const web = () => mesh.json("inspect web");
  const page = await browse(t, `${mesh.address}#/services/shop/web`);

  await page.getByRole("button", { name: "Scale" }).focus();
  await page.keyboard.press("Enter");
  await sees(page, "The service has 2 replicas");
  await page.keyboard.press("ArrowUp");
  await sees(page, "meshnode scale shop/web=3");
  await checkAccessibility(page);
  assert.equal((await web()).replicas, 2);
  await page.getByLabel("Replicas").fill("2.5");
  await sees(page, "must be a whole number");
  await page.getByLabel("Replicas").fill("3");
  await sees(page, "1 slot will be added");
  await mesh.run("scale web=4");
  await page.keyboard.press("Enter");
  await sees(page, "The mesh has changed since this dialog opened");
  await sees(page, "The last 1 slot will be removed");
  assert.equal((await web()).replicas, 4);
  await page.keyboard.press("Enter");
  await sees(page, "3 of 3 slots healthy");

  await mesh.deploy(slow("two"));
  await until("a step is done", async () => (await web()).rollout.updated === 1);
  // The delay is a hold by the pace policy, which can be cut short.
  await page.getByRole("button", { name: "Resume" }).waitFor();
  await act(page, "Pause", "will pause", "meshnode rollout pause shop/web");
  assert.equal((await web()).state, "paused");
  await act(page, "Resume", "meshnode rollout resume shop/web");
  assert.equal((await web()).state, "updating");
  await act(page, "Undo", "changes from (hidden) to (hidden)", "meshnode rollout undo shop/web --to 1");
  await until("it is back", async () => (await web()).tasks.every((it) => it.revision === 1));

  const { node } = (await web()).tasks[0];
  await page.goto(`${mesh.address}#/nodes/${node}`);
  await sees(region(page, "Tasks"), "shop/web.1");
  await checkAccessibility(page);
  await act(page, "Drain", /shop\/web\.1 will be relocated to node-/, `meshnode node drain ${node}`);
  await sees(page, "No tasks run on this node");
  await act(page, "Activate");

  await page.goto(`${mesh.address}#/services/shop/db`);
  await page.getByRole("button", { name: "Remove" }).click();
  await page.getByLabel("Also remove").check();
  await sees(page.getByRole("dialog"), "shop/web will be stopped and removed");
  await sees(page.getByRole("dialog"), "meshnode rm shop/db --cascade");
  await page.getByLabel("Also remove").press("Enter");
  assert.notEqual((await web()).state, "removing");
  await page.getByRole("dialog").getByRole("button", { name: "Remove" }).click();
  await sees(page, "Nothing is deployed yet");
});

test("problems come first, a reader changes nothing, and a page says when it is stale or disconnected", async (t) => {
  const nightly = { runtime: "process", command: "true", "x-mesh": { schedule: { cron: "0 3 * * *" } } };
  const mesh = await startMesh(t, { web: idle, nightly });
  const reader = await mesh.uiAs("read");
  const page = await browse(t, `${reader.address}#/services/shop/nightly`);
  await sees(region(page, "Runs"), "No runs yet");
  await mesh.run("trigger nightly");
  await sees(region(page, "Runs"), "succeeded");
  await sees(page, "credential:read");
  assert(await page.getByRole("button", { name: "Remove" }).isDisabled());

  await page.goto(reader.address);
  await sees(page, "No problems");
  await mesh.deploy({
    lonely: {
      ...idle,
      deploy: { placement: { constraints: [`node.labels.a == ${MARKUP.replaceAll("=", "")}`] } },
      "x-mesh": { start_timeout: "1s" },
    },
  });
  await sees(page.locator(".notices"), "<b idplanted>");

  for (const pid of mesh.pids.slice(1)) process.kill(pid, "SIGKILL");
  await sees(page, "This may be out of date");
  await sees(page, "There is no quorum");
  await page.getByRole("link", { name: "Nodes", exact: true }).click();
  await sees(page, "suspect");
  await checkAccessibility(page);
  reader.child.kill();
  await sees(page, "Disconnected from the mesh");
  await sees(page, "node-3");
});

test("a drained node shows what is left on it, and a page that is cut off claims nothing", async (t) => {
  const placement = { constraints: ["node.hostname == node-1"] };
  const mesh = await startMesh(t, { db: { ...idle, deploy: { ...idle.deploy, placement } } });
  const reader = await mesh.uiAs("read");
  const { node } = (await mesh.json("inspect db")).tasks[0];
  await mesh.run(`node drain ${node} --detach`);
  const page = await browse(t, `${reader.address}#/nodes`);
  await sees(page, "draining, 1 task left");
  await mesh.run(`node activate ${node}`);
  await page.goto(reader.address);
  await sees(page, "No problems");
  reader.child.kill();
  await sees(page, "State unknown");
});

test("the pages say what the loss of a node would cost", async (t) => {
  const mesh = await startMesh(t, { db: { ...idle, volumes: ["data:data"] } });
  const page = await browse(t, mesh.address);
  await page.getByRole("link", { name: "Nodes", exact: true }).click();
  await sees(page, "volume shop_data would be lost");
  await sees(page, "shop/db would stop until the node returns");
  await checkAccessibility(page);
});

test("a standby copy shows its age, and a notice once it is behind", async (t) => {
  const volumes = { data: { "x-mesh": { standby: { every: "1s", copies: 2 } } } };
  const mesh = await startMesh(t, { db: { ...idle, volumes: ["data:data"] } }, volumes);
  const page = await browse(t, mesh.address);
  await page.getByRole("link", { name: "Volumes", exact: true }).click();
  const ages = page.getByRole("row", { name: "shop_data" }).getByText(/\d+ s old/);
  await ages.nth(1).waitFor();

  const [{ standbys }] = await mesh.json("volume ls");
  await mesh.run(`node drain ${standbys[0].node}`);
  await sees(page, "are behind");
  await checkAccessibility(page);
});

test("a volume's backups are followed from no target to a failure", async (t) => {
  const mesh = await startMesh(t, { db: { ...idle, volumes: ["data:data"] } });
  const page = await browse(t, mesh.address);
  await sees(page, "1 volume without backups");
  await page.getByRole("link", { name: "Volumes", exact: true }).click();
  await sees(page.getByRole("row", { name: "shop_data" }), "Never");

  // Any file that is not empty will do for a password.
  await mesh.run("backup-target set repository --password-file compose.yaml");
  await mesh.run("exec db -- touch data/file");
  await mesh.run("volume backup --all");
  await mesh.run("volume verify shop_data");
  await page.getByRole("row", { name: "shop_data" }).locator("time").nth(1).waitFor();
  await mesh.run("exec db -- rm data/file");
  await assert.rejects(mesh.run("volume backup --all"));
  await sees(page, "the volume has no files");
  await checkAccessibility(page);
});

test("a replicated service shows its primary and its lag, and says when it has no primary or protection", async (t) => {
  const FAULTS = mkdtempSync(join(tmpdir(), "faults"));
  t.after(() => rmSync(FAULTS, { recursive: true }));
  const steps = ["position", "fence", "promote", "follow", "rejoin"];
  const replication = Object.fromEntries(steps.map((it) => [it, ["sh", join(import.meta.dirname, "recipe.sh"), it]]));
  const db = {
    ...idle,
    environment: { FAULTS },
    expose: [5000],
    volumes: ["data:data"],
    deploy: { ...idle.deploy, replicas: 3 },
    "x-mesh": { replication },
  };
  const mesh = await startMesh(t, { db });
  const page = await browse(t, `${mesh.address}#/services/shop/db`);
  const copies = region(page, "Replication");
  const copy = (slot) => copies.getByRole("row", { name: `db.${slot}` });
  await sees(copies, /Term \d+, protected/);
  await sees(copy(1), "primary");
  await sees(copy(2), "following");
  writeFileSync(join(FAULTS, "behind"), "");
  await sees(copy(2), "300 bytes");
  await checkAccessibility(page);
  rmSync(join(FAULTS, "behind"));
  await sees(copy(2), /^0 bytes/);

  writeFileSync(join(FAULTS, "unpromotable"), "");
  await assert.rejects(mesh.run("switchover db --timeout 1s"));
  await sees(page.locator(".notices"), "has no primary");
  assert.equal(await copies.getByText("primary").count(), 0);
  await page.getByRole("link", { name: "Overview" }).first().click();
  await sees(page.locator(".notices"), "has no primary");
  await sees(region(page, "Services"), "down");
  await sees(page, "0 of 1 healthy");
  rmSync(join(FAULTS, "unpromotable"));
  await sees(page, "1 of 1 healthy");

  await region(page, "Services").getByRole("link", { name: "db" }).click();
  const { primary, term } = (await mesh.json("inspect db")).replication;
  await sees(copy(primary), "primary");
  await sees(copies, `Term ${term},`);
  await page
    .getByRole("link", { name: `elect: promote slot ${primary}` })
    .first()
    .click();
  await sees(region(page, "Answer"), `promote slot ${primary}`);

  await page.goBack();
  await page.getByRole("button", { name: "2 days" }).click();
  await sees(page.getByRole("group", { name: "Marks" }), new RegExp(`failover .*db.${primary}`));
  await mesh.run("scale db=1 --detach");
  await sees(page.locator(".notices"), "The service is not protected");
});

test("the log filter finds what is old, coloured or far into a long line", async (t) => {
  const script = String.raw`printf 'pay\033[31mment failed\n%05000d payment late\n' 0; seq 500; exec sleep 999`;
  const mesh = await startMesh(t, { web: { ...idle, command: ["sh", "-c", script] } });
  const page = await browse(t, mesh.address);
  await region(page, "Services").getByRole("link", { name: "web" }).click();
  await sees(region(page, "Logs"), "499");
  await page.getByLabel("Filter the logs").fill("Payment");
  await sees(region(page, "Logs"), "payment failed");
  await sees(region(page, "Logs"), "payment late");
});
