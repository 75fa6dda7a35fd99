// A real mesh, from `meshnode dev`, and Chromium on its dashboard.

import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { createServer } from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { chromium } from "playwright-core";

export const PROGRAM = process.env.MESHNODE_PROGRAM;
/** The browser gets the scripts and styles of this checkout, so that an edit needs no build. */
const FROM_DISK = Boolean(process.env.DASHBOARD_FROM_DISK);
/** Only a failing test ever waits this long. */
const PATIENCE = 90_000;
const AXE = readFileSync(new URL(import.meta.resolve("axe-core")), "utf8");

export const site = (mode) => ({
  runtime: "process",
  command: [process.execPath, join(import.meta.dirname, "site.js"), mode],
});
export const idle = { runtime: "process", command: "sleep 3600", deploy: { update_config: { monitor: "0s" } } };

export async function until(what, check) {
  for (const began = Date.now(); ; await new Promise((resolve) => setTimeout(resolve, 50))) {
    const value = await check();
    if (value) return value;
    assert(Date.now() - began < PATIENCE, `timed out waiting until ${what}`);
  }
}

export async function freePort() {
  const server = createServer().listen(0, "127.0.0.1");
  await once(server, "listening");
  const { port } = server.address();
  server.close();
  return port;
}

/** The mesh stops when the test `t` ends. */
export async function startMesh(t, services, volumes = { data: {} }) {
  assert(PROGRAM, "MESHNODE_PROGRAM names the binary to test");
  const cwd = mkdtempSync(join(tmpdir(), "dashboard"));
  const env = { PATH: process.env.PATH, TMPDIR: cwd, DOCKER_HOST: "unix:///nonexistent", COMPOSE_PROJECT_NAME: "shop" };
  const children = [];
  t.after(async () => {
    const running = children.filter((it) => it.exitCode === null && it.signalCode === null);
    await Promise.all(running.map((it) => it.kill("SIGINT") && once(it, "exit")));
    rmSync(cwd, { recursive: true });
  });
  const start = async (words, extra) => {
    const child = spawn(PROGRAM, words, { cwd, env: { ...env, ...extra }, stdio: ["ignore", "pipe", "pipe"] });
    children.push(child);
    let printed = "";
    for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (printed += text));
    const [address] = await until("it prints its address", () => {
      assert.equal(child.exitCode, null, printed);
      return printed.match(ADDRESS);
    });
    return { child, address, printed };
  };
  const write = (services) => writeFileSync(join(cwd, "compose.yaml"), JSON.stringify({ services, volumes }));
  const run = async (line) =>
    (await promisify(execFile)(PROGRAM, line.split(" "), { cwd, env, maxBuffer: 1 << 26 })).stdout;
  const json = async (line) => JSON.parse(await run(`${line} --json`));

  write(services);
  const { address, printed } = await start(["dev", "compose.yaml"]);
  await until("it is deployed", async () => {
    const all = await json("ls");
    return all.length === Object.keys(services).length && all.every((it) => it.state !== "deploying");
  });
  return {
    address,
    run,
    json,
    pids: [...printed.matchAll(/pid (\d+)/g)].map((it) => Number(it[1])),
    deploy(services, flags = "--detach") {
      write(services);
      return run(`deploy compose.yaml ${flags}`);
    },
    /** `meshnode ui`, with a new credential. */
    async uiAs(role) {
      const [MESHNODE_ACCESS, [node]] = [await run(`access create ${role} --role ${role}`), await json("nodes")];
      return start(["ui", "--no-open", "--host", node.address], { MESHNODE_ACCESS });
    },
  };
}

export const findChromium = () =>
  process.env.CHROMIUM ?? execFileSync("sh", ["-c", "command -v chromium"], { encoding: "utf8" }).trim();

/** The address that `meshnode dev` and `meshnode ui` print. */
export const ADDRESS = /http:\/\/127\.0\.0\.1:\d+\/\w{32}\//;

/** The test fails if the page throws, breaks its content security policy, or calls anyone else. */
export async function browse(t, address, { executablePath = findChromium(), ...options } = {}) {
  const browser = await chromium.launch({ executablePath });
  const page = await browser.newPage({ viewport: { width: 1280, height: 900 }, ...options });
  const complaints = [];
  t.after(async () => {
    await browser.close();
    assert.deepEqual(complaints, []);
  });
  page.setDefaultTimeout(PATIENCE);
  page.on("pageerror", (error) => complaints.push(error.stack));
  page.on("console", (it) => /Content Security Policy|Trusted/.test(it.text()) && complaints.push(it.text()));
  page.on("request", (it) => it.url().startsWith(new URL(address).origin) || complaints.push(it.url()));
  if (FROM_DISK)
    await page.route(/\/\w{32}\/(?!v1\/)[\w/-]+\.(js|css)$/, (route) =>
      route.fulfill({ path: join(import.meta.dirname, "..", ...route.request().url().split("/").slice(4)) }),
    );
  await page.goto(address);
  return page;
}

export const sees = (within, text) => within.getByText(text).first().waitFor();
export const region = (page, name) => page.getByRole("region", { name, exact: true });

/** Presses a button, sees what it would do, and confirms. */
export async function act(page, verb, ...preview) {
  await page.getByRole("button", { name: verb, exact: true }).first().click();
  const dialog = page.getByRole("dialog");
  for (const text of preview) await sees(dialog, text);
  await dialog.getByRole("button", { name: verb }).click();
  await dialog.waitFor({ state: "detached" });
}

/** In light and in dark, at desktop and phone widths. */
export async function checkAccessibility(page) {
  await page.evaluate(AXE);
  for (const [colorScheme, width] of [
    ["dark", 360],
    ["light", 1280],
  ]) {
    await page.emulateMedia({ colorScheme });
    await page.setViewportSize({ width, height: 900 });
    const { violations } = await page.evaluate("axe.run({preload: false})");
    assert.deepEqual(
      violations.map((it) => `${it.id}: ${it.nodes[0].html}`),
      [],
      page.url(),
    );
    assert(await page.evaluate("document.documentElement.scrollWidth <= innerWidth"), `${page.url()} is too wide`);
  }
}
