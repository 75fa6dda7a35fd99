import assert from "node:assert/strict";
import { test } from "node:test";
import { act, browse, checkAccessibility, freePort, idle, region, sees, site, startMesh, until } from "./harness.js";

function shop(port, { environment, replicas = 3, update, policies }) {
  const web = {
    ...site("serve"),
    environment,
    healthcheck: { test: "test -e ready", start_period: "1m", start_interval: "100ms" },
    ports: [{ published: port, target: 80, app_protocol: "http" }],
    deploy: {
      replicas,
      update_config: { order: "start-first", monitor: "0s", ...update },
      rollback_config: { monitor: "0s" },
    },
    "x-mesh": { policies },
  };
  const visitors = { ...site("visit"), environment: { SITE: `http://127.0.0.1:${port}/cart` }, depends_on: ["web"] };
  return { web, visitors: { ...visitors, deploy: { update_config: { monitor: "0s" } } } };
}

/** A judge that never has enough requests to pass a release. */
const patient = { module: "regression-guard", settings: { requests: 1_000_000 } };
const heading = (page, name) => page.getByRole("heading", { name, exact: true }).waitFor();
const hasServed = (mesh, requests) =>
  until("it has had visitors", async () => (await mesh.json("stats web")).some((it) => it.requests >= requests));

/** Opens a dialog, lets `meanwhile` change the rollout, and confirms. */
async function isRefused(page, verb, named, meanwhile) {
  await page.getByRole("button", { name: verb, exact: true }).click();
  const dialog = page.getByRole("dialog");
  await sees(dialog, named);
  await meanwhile();
  await dialog.getByRole("button", { name: verb }).click();
  await sees(dialog.getByRole("alert"), "has changed");
  await sees(dialog, named);
  await dialog.getByRole("button", { name: "Cancel" }).click();
}

test("a rollback keeps its address, reason and evidence after a later release is promoted", async (t) => {
  const port = await freePort();
  const contrary = { module: "rules", shadow: true, settings: { rules: [{ action: "pass" }] } };
  const release = (environment) => shop(port, { environment, policies: { judge: [patient, contrary] } });
  const mesh = await startMesh(t, release({}));
  await hasServed(mesh, 20);
  await assert.rejects(mesh.deploy(release({ FAIL_EVERY: "1" }), "--json"));

  // The bad revision's tasks were gone before the page was opened.
  const page = await browse(t, `${mesh.address}#/rollouts/shop/web`);
  await sees(page.locator("figure", { hasText: "Errors" }), "peak 100%");
  await page.getByRole("link", { name: "Link to this rollout" }).click();
  const address = page.url();
  await mesh.deploy(release({ EDITION: "three" }));
  await sees(page, "This is an earlier rollout");
  assert.equal(await page.getByRole("button", { name: /Pause|Promote|Undo/ }).count(), 0);

  await region(page, "Rollouts").getByRole("link", { name: "Rollout of revision 3" }).click();
  await sees(region(page, "Evidence").getByRole("row", { name: "All visitors New: revision 3" }), /\d ms/);
  await sees(region(page, "Share of traffic"), /held to [1-9]/);
  await checkAccessibility(page);
  await act(page, "Promote", "The rollout of revision 3 will pass", "meshnode rollout promote shop/web");
  await sees(page.locator(".lead"), "promoted");
  await until("it has ended", async () => (await mesh.json("inspect web")).rollout.finished);
  assert.equal(await page.getByRole("button", { name: "Promote" }).count(), 0);
  const cleanup = region(page, "Timeline").getByRole("link", { name: "cleanup:" });
  await sees(region(page, "Timeline"), /\d cleanup decision/);
  assert.equal(await cleanup.count(), 0);
  await page.getByText(/\d cleanup decision/).click();
  await cleanup.first().waitFor();

  await page.getByRole("link", { name: "shop/web" }).click();
  await page.getByRole("button", { name: "30 days" }).click();
  await sees(page.getByRole("group", { name: "Marks" }), /rollback .*revision/);
  await page.getByRole("button", { name: "Roll back to 2" }).click();
  await sees(page.getByRole("dialog"), "Revision 2 has failed before");
  await page.getByRole("button", { name: "Cancel" }).click();
  await region(page, "Rollouts").getByRole("link", { name: "Rollout of revision 2" }).click();
  assert.equal(page.url(), address);
  await page.reload();
  await sees(page.locator(".notices"), "The new revision");
  await sees(page.locator(".lead"), "from revision 1");
  await sees(region(page, "What changed"), "environment.FAIL_EVERY");
  const route = (revision) => region(page, "Evidence").getByRole("row", { name: `GET /cart ${revision}` });
  await sees(route("Old: revision 1"), /ok: \d/);
  await sees(route("New: revision 2"), /5xx: \d/);
  await sees(route("New: revision 2"), /\d ms/);
  await sees(region(page, "Timeline"), "shadow disagrees");

  // No shipped policy fails, so this stands in for one that does.
  const why = await mesh.json("why web");
  for (const { shadow } of why.decisions) if (shadow) Object.assign(shadow, { answer: null, error: "it is not ready" });
  await page.route("**/v1/why/*", (route) => route.fulfill({ json: why }));
  await page.reload();
  await sees(region(page, "Timeline"), "shadow gave no answer");
  assert.equal(await page.getByText("disagrees").count(), 0);
  await checkAccessibility(page);

  await page.getByRole("link", { name: "judge: rollback" }).click();
  await sees(region(page, "Shadow"), "gave no answer");
  await sees(route("New: revision 2"), /5xx: \d/);
  const question = region(page, "Question");
  assert.equal(await question.getByText("GET /cart").count(), 0);
  for (const part of ["context", "extra", "routes"]) await question.getByText(part, { exact: true }).click();
  await sees(question.locator("summary"), "GET /cart");
  await page.getByRole("link", { name: "Rollout of revision 2" }).click();
  assert.equal(page.url(), address);

  await page.goto(`${mesh.address}#/rollouts/shop/web/0`);
  await sees(page, "This rollout is not stored");
});

test("a dialog acts only on the rollout that it named, and each of three revisions has its share", async (t) => {
  const port = await freePort();
  const pace = { module: "canary", settings: { steps: [25], hold: "1h" } };
  const release = (EDITION, parallelism, policies) =>
    shop(port, { environment: { EDITION }, replicas: 4, update: { parallelism, delay: "1h" }, policies });
  const mesh = await startMesh(t, release("one", 2));
  const rollout = async () => (await mesh.json("inspect web")).rollout;
  const page = await browse(t, `${mesh.address}#/rollouts/shop/web`);
  await mesh.deploy(release("two", 2));
  await sees(region(page, "Steps"), "2 of 4 slots");
  await isRefused(page, "Pause", "The rollout of revision 2 will pause", () => mesh.deploy(release("three", 1)));
  assert.equal((await rollout()).state, "updating");

  const shares = region(page, "Share of traffic");
  await until("the three shares make a whole", async () => {
    const text = await shares.innerText();
    const parts = [/([\d.]+)% of requests go to revision 3/, /revision 2, ([\d.]+)%/, /old: revision 1, ([\d.]+)%/];
    const figures = parts.map((it) => Number(text.match(it)?.[1]));
    return figures.every((it) => it > 10) && Math.abs(figures.reduce((a, b) => a + b) - 100) < 1;
  });

  await isRefused(page, "Undo", "This ends the rollout of revision 3", () => mesh.deploy(release("four", 1, { pace })));
  assert.equal((await rollout()).revision, 4);
  await page.getByRole("link", { name: "pace:" }).first().click();
  const ask = async (policy) => {
    await page.locator("select").selectOption(policy);
    const [request] = await Promise.all([
      page.waitForRequest(/replay$/),
      page.getByRole("button", { name: "Ask" }).click(),
    ]);
    await sees(page, /(same|different) decision/);
    return request.postDataJSON().settings;
  };
  assert.equal(await ask("canary"), undefined);
  assert.deepEqual(await ask("deploy-window"), {});
  await sees(page, "--settings '{}'");

  await page.goBack();
  await act(page, "Undo", "This ends the rollout of revision 4");
  await heading(page, "Undo to revision 1");
  await page.getByRole("link", { name: "shop/web" }).click();
  await sees(region(page, "Rollouts"), "Undo to revision 1");
});

test("one replica is compared with its earlier requests, and a dialog does not pause its rollback", async (t) => {
  const port = await freePort();
  const release = (environment) =>
    shop(port, { environment, replicas: 1, update: { order: "stop-first" }, policies: { judge: patient } });
  const mesh = await startMesh(t, release({}));
  await hasServed(mesh, 60);
  const page = await browse(t, `${mesh.address}#/rollouts/shop/web`);
  // One request that the old task answered during the rollout would be shown, and not the earlier ones.
  const { pid } = (await mesh.json("inspect visitors")).tasks[0];
  process.kill(pid, "SIGSTOP");
  try {
    await mesh.deploy(release({ EDITION: "two" }));
    await until("the old task is gone", async () =>
      (await mesh.json("inspect web")).tasks.every((it) => it.revision === 2),
    );
  } finally {
    process.kill(pid, "SIGCONT");
  }
  await sees(region(page, "Evidence").getByRole("row", { name: "All visitors Old: revision 1, earlier" }), /\d ms/);

  // A rollback has the ID of the rollout that it turns back, and differs only in its target.
  await isRefused(page, "Pause", "The rollout of revision 2 will pause", async () => {
    await fetch(`http://127.0.0.1:${port}/break`);
    await until("it turns back", async () => (await mesh.json("inspect web")).rollout.target === 1);
  });
  await sees(page, "Rollout rolled back");
});

test("a rollout that awaits approval is flagged, and goes on when enough people have approved it", async (t) => {
  const release = (EDITION) => ({ web: { ...idle, environment: { EDITION } } });
  const mesh = await startMesh(t, release("one"));
  const rollout = async () => (await mesh.json("inspect web")).rollout;
  await mesh.run('policy default pace approval --required --settings {"count":2}');
  await mesh.deploy(release("two"));
  const page = await browse(t, mesh.address);
  const notices = page.locator(".notices");
  await sees(notices, "shop/web has a rollout that awaits approval");
  await sees(notices, "0 of 2 approvals");
  await heading(page, "1 problem");

  await notices.getByRole("link", { name: "rollout" }).click();
  await sees(notices, "The rollout awaits approval");
  await sees(region(page, "Timeline"), "pace: hold");
  assert.equal(await notices.getByText("0 of 2 approvals").count(), 1);
  assert.equal(await page.getByRole("button", { name: "Resume" }).count(), 0);
  await isRefused(page, "Approve", "the rollout of revision 2", () => mesh.deploy(release("three")));
  assert.deepEqual((await rollout()).approvals, []);
  await heading(page, "Rollout of revision 3");
  await act(page, "Approve", "the rollout of revision 3", "meshnode rollout approve shop/web");
  const [first] = (await rollout()).approvals;
  await sees(page.locator(".lead"), `Approved by ${first}.`);
  await sees(notices, "1 of 2 approvals");
  await checkAccessibility(page);

  const { address } = await mesh.uiAs("deploy");
  const other = await browse(t, `${address}#/services/shop/web`);
  await sees(other.locator(".notices"), "The rollout awaits approval");
  await page.goto(`${mesh.address}#/`);
  await sees(notices, "1 of 2 approvals");
  await act(other, "Approve", `Approved so far by ${first}`);
  await sees(other.locator(".lead"), `Approved by ${first}, credential:deploy`);
  await sees(other.locator(".lead"), "completed");
  assert.equal(await other.getByRole("button", { name: "Approve" }).count(), 0);
  await heading(page, "No problems");
});

test("a decision shows every answer, and each policy is asked again with its own settings", async (t) => {
  const markup = "<img/src=x>";
  const never = { rules: [{ if: "false", action: "hold", reason: markup }] };
  const pace = [
    { module: "canary", settings: { steps: [50] } },
    "approval",
    { module: "rules", shadow: true, settings: never },
  ];
  const mesh = await startMesh(t, { web: idle });
  await mesh.run(`policy default pace rules --required --settings ${JSON.stringify(never)}`);
  await mesh.deploy({ web: { ...idle, environment: { EDITION: "two" }, "x-mesh": { policies: { pace } } } });
  const page = await browse(t, `${mesh.address}#/rollouts/shop/web`);
  const entry = region(page, "Timeline").getByRole("listitem").filter({ hasText: "3 policies asked" });
  await sees(entry, "shadow abstains");
  await entry.getByRole("link", { name: "pace: hold" }).click();

  const answer = (policy) =>
    region(page, "Answers")
      .getByRole("listitem")
      .filter({ hasText: `${policy} answers` });
  await sees(answer("rules"), "abstain");
  await sees(answer("rules"), markup);
  await sees(answer("canary"), "advance");
  await sees(answer("canary"), '{"steps":[50]}');
  await sees(answer("approval"), "0 of 1 approvals");
  const tags = ["rules", "canary", "approval"].map((it) => answer(it).locator(".tag").allInnerTexts());
  assert.deepEqual(await Promise.all(tags), [["required"], [], ["won"]]);
  assert.deepEqual(await region(page, "Shadow").locator(".tag").allInnerTexts(), ["abstains"]);
  assert.equal(await page.locator("main img").count(), 0);

  await page.locator("select").selectOption("canary");
  await page.getByPlaceholder("as recorded").waitFor();
  const [request] = await Promise.all([
    page.waitForRequest(/replay$/),
    page.getByRole("button", { name: "Ask" }).click(),
  ]);
  const { decision, settings } = request.postDataJSON();
  assert.deepEqual([decision.question.context.settings, settings], ['{"steps":[50]}', undefined]);
  await sees(page, "same decision");
  await checkAccessibility(page);
  await page.locator("select").selectOption("deploy-window");
  await page.getByPlaceholder("its defaults").waitFor();
});
