// The dashboard as it is used in production: from a laptop, for containers behind HTTPS.

import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { test } from "node:test";
import { ADDRESS, act, browse, checkAccessibility, region, sees, until } from "./harness.js";
import { startHosts } from "./hosts.js";

const web = {
  image: "busybox:test",
  command: ["sh", "-c", "echo hello >/index.html; echo serving from a container; exec httpd -f -p 8000 -h /"],
  stop_signal: "SIGKILL",
  volumes: ["data:/data"],
  deploy: { update_config: { monitor: "0s" } },
  "x-mesh": {
    ingress: [
      { host: "shop.test", port: 8000 },
      { host: "own.test", port: 8000, tls: { cert: "chain", key: "key" } },
      { host: "plain.test", port: 8000, tls: "off" },
    ],
  },
};

test("a laptop shows a container, its ingress and its certificates through --host", async (t) => {
  const { server, laptop } = startHosts(t);
  const [settings] = await Promise.all([laptop.startPebble(server.ip), server.startEngine()]);
  await server.startNode();
  for (const [key, value] of Object.entries(settings)) await server.run(`"$MESHNODE" settings set ${key} ${value}`);
  laptop.env.MESHNODE_ACCESS = await server.run('"$MESHNODE" access create ann --role admin');
  const host = `--host ${server.ip}:7421`;

  await laptop.selfSigned("own", "DNS:own.test", 60);
  const deploy = (services) => {
    const secrets = { chain: { file: "own.crt" }, key: { file: "own.key" } };
    const volumes = { data: { "x-mesh": { backup: false } } };
    writeFileSync(join(laptop.cwd, "compose.yaml"), JSON.stringify({ name: "shop", services, secrets, volumes }));
    return laptop.run(`"$MESHNODE" deploy compose.yaml ${host}`);
  };
  await deploy({ web });
  const [address] = await laptop.serve(`exec "$MESHNODE" ui --no-open ${host}`, (it) => it.match(ADDRESS));
  const page = await browse(t, address, { executablePath: laptop.chromium() });
  await sees(page.getByRole("banner"), `${server.ip}:7421 · credential:ann · admin`);
  await sees(region(page, "Services"), "busybox:test");
  await sees(page, "2 of 2 issued");
  await sees(page, /The first expires in (59|60) days/);
  await sees(page, "No problems");

  await region(page, "Services").getByRole("link", { name: "web" }).click();
  await sees(region(page, "Addresses"), /https:\/\/shop\.test\/ certificate from .*Pebble/);
  await sees(region(page, "Addresses"), /https:\/\/own\.test\/ certificate from .*own/);
  await sees(region(page, "Addresses"), "http://plain.test/");
  await sees(region(page, "Logs"), "serving from a container");
  await sees(region(page, "Slots"), /[\d.]+ MiB/);
  await sees(region(page, "Volumes"), "shop_data");
  const visit = `curl -fsS --cacert own.crt --resolve own.test:443:${server.ip} https://own.test/`;
  await laptop.serve(`while ${visit}; do sleep 0.2; done`, (it) => it.includes("hello"));
  await sees(page.locator("figure", { hasText: "Requests" }), /peak [1-9]/);
  await checkAccessibility(page);

  await page.goto(`${address}#/nodes/server`);
  await sees(page, "Container engine available");

  // The authority looks for this host where nothing answers.
  const astray = JSON.stringify({ host: "astray.test", addresses: [laptop.ip] });
  await laptop.run(`curl -fsS -d '${astray}' http://${laptop.ip}:8055/add-a`);
  await deploy({
    web: { ...web, "x-mesh": { ingress: [...web["x-mesh"].ingress, { host: "astray.test", port: 8000 }] } },
  });
  await page.goto(`${address}#/`);
  await sees(page.locator(".notices"), "astray.test/ of shop/web");
  await sees(page, "2 of 3 issued");

  await region(page, "Services").getByRole("link", { name: "web" }).click();
  await act(page, "Remove", `meshnode rm shop/web ${host}`);
  await sees(page, "Nothing is deployed yet");
  await until("the container is gone", async () => (await server.run("docker ps -q")) === "");
});
