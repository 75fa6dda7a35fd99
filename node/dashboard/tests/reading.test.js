// What an operator reads and types: failures, refused values, times, messages and filters.

import assert from "node:assert/strict";
import { test } from "node:test";
import { browse, checkAccessibility, idle, region, sees, startMesh } from "./harness.js";

test("values are refused with a reason, and a service's page has what is its own", async (t) => {
  const OUTPUT = "no `table` <b>here</b>";
  const nightly = { runtime: "process", command: "false", "x-mesh": { schedule: "0 3 * * *" } };
  const db = { ...idle, command: ["sh", "-c", `echo '${OUTPUT}'; exec sleep 3600`], volumes: ["data:data"] };
  const mesh = await startMesh(t, { db, nightly }, { data: { "x-mesh": { standby: { every: "1s" } } } });
  const page = await browse(t, `${mesh.address}#/services/shop/db`);

  await t.test("its volumes", async () => {
    const row = region(page, "Volumes").getByRole("row", { name: "shop_data" });
    await sees(row.locator('[data-heading="Home"]'), (await mesh.json("inspect db")).tasks[0].node);
    await sees(row, /\d+ s old/);
    await sees(row, "Never");
    await checkAccessibility(page);
  });

  await t.test("the Scale dialog", async () => {
    await page.getByRole("button", { name: "Scale" }).click();
    const dialog = page.getByRole("dialog");
    for (const [typed, reason] of [
      ["-1", "cannot be negative"],
      ["1.5", "must be a whole number"],
      ["99999999999999999999", "at most 10,000 replicas"],
      ["", "Enter the number of replicas"],
      ["e", "must be a number"],
      ["many", "Enter the number of replicas"],
      ["1.00000001", "must be a whole number"],
    ]) {
      await page.getByLabel("Replicas").fill("");
      await page.keyboard.type(typed);
      await sees(dialog.getByRole("alert"), reason);
      assert(await dialog.getByRole("button", { name: "Scale" }).isDisabled(), typed);
    }
    await checkAccessibility(page);
    await dialog.getByRole("button", { name: "Cancel" }).click();
  });

  await t.test("filters survive Back and a reload", async () => {
    await page.getByRole("link", { name: "Overview" }).first().click();
    await sees(page.locator(".notices code"), "meshnode backup-target set");
    await page.getByLabel("Filter the services").fill("/DB");
    await region(page, "Services").getByRole("link", { name: "db" }).click();
    await page.getByLabel("Filter the logs").fill("`table` <b>");
    await page.reload();
    await sees(region(page, "Logs"), OUTPUT);
    assert.equal(await page.getByLabel("Filter the logs").inputValue(), "`table` <b>");
    await page.goBack();
    assert.equal(await page.getByLabel("Filter the services").inputValue(), "/DB");
    assert.equal(await region(page, "Services").getByRole("link", { name: "nightly" }).count(), 0);
  });

  await t.test("a failed run", async () => {
    await assert.rejects(mesh.run("trigger nightly"));
    await page.locator(".notices").getByRole("link", { name: "shop/nightly" }).click();
    await sees(page.locator(".lead"), /Last run: failed .*\(.*\d\d:\d\d.*\)/);
    await sees(page.locator(".lead"), /Next run: .*\(.*03:00.*\)/);
    assert.equal(await page.locator("main h2").first().innerText(), "Runs");
    await sees(page.locator(".notices"), "run 1 failed");
    assert.deepEqual(await page.locator("main .state.good").allInnerTexts(), []);
    await checkAccessibility(page);
  });
});
