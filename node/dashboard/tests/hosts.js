// Two test hosts, a server and a laptop: network namespaces with a wire between them and no route out. They need root.

import assert from "node:assert/strict";
import { execFile, execFileSync, spawn } from "node:child_process";
import { mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { promisify } from "node:util";
import { findChromium, PROGRAM, until } from "./harness.js";

const shell = (script) => execFileSync("sh", ["-ec", script], { encoding: "utf8" });

class Host {
  /** What must be undone while the host's servers still run. */
  cleanups = [];

  constructor(name, ip, cwd) {
    const env = { PATH: "/usr/sbin:/usr/bin:/sbin:/bin", HOME: cwd, MESHNODE: PROGRAM };
    Object.assign(this, { name, ip, cwd, env, entry: `--net=/run/netns/${name}` });
  }

  async run(script) {
    const { cwd, env } = this;
    return (await promisify(execFile)("nsenter", [this.entry, "sh", "-ec", script], { cwd, env })).stdout;
  }

  succeeds(script) {
    return this.run(script).then(
      () => true,
      () => false,
    );
  }

  /** Starts a server, and waits until `isReady`, which is given what it has printed, returns something. */
  serve(script, isReady) {
    const { cwd, env } = this;
    const child = spawn("nsenter", [this.entry, "sh", "-ec", script], { cwd, env, stdio: ["ignore", "pipe", "pipe"] });
    let printed = "";
    for (const stream of [child.stdout, child.stderr]) stream.on("data", (text) => (printed += text));
    return until(`\`${script}\` is ready`, () => {
      assert.equal(child.exitCode, null, printed);
      return isReady(printed);
    });
  }

  /** A Docker engine with the image `busybox:test`. */
  async startEngine() {
    const engine = join(this.cwd, "engine");
    this.env.DOCKER_HOST = `unix://${engine}/socket`;
    // With mounts of its own, which go when it does.
    await this.serve(
      `mkdir ${engine}; echo {} >${engine}/config.json
      exec unshare --mount dockerd --config-file ${engine}/config.json --log-level error \
        --data-root ${engine}/data --exec-root ${engine}/run --pidfile ${engine}/pid --host $DOCKER_HOST`,
      () => this.succeeds("docker version"),
    );
    // Through the engine, so that the containers take their cgroups with them.
    this.cleanups.push("timeout 20 docker ps -aq | xargs -r timeout 20 docker rm -f");
    await this.run(`mkdir -p image/bin; cp /bin/busybox image/bin
      for name in sh httpd sleep; do ln -s busybox image/bin/$name; done
      tar -C image -c . | docker import - busybox:test`);
  }

  /** A node that trusts `pebble.crt`. */
  async startNode() {
    this.env.MESHNODE_DATA_DIR = join(this.cwd, "node");
    this.env.MESHNODE_SOCKET = join(this.cwd, "node/meshnode.sock");
    // Before the containers are removed, or it would replace them.
    this.cleanups.unshift("kill -KILL $(cat node.pid)");
    await this.serve(
      `echo $$ >node.pid; SSL_CERT_FILE=pebble.crt exec "$MESHNODE" start --name server --listen ${this.ip}:7421`,
      () => this.succeeds('"$MESHNODE" settings get acme-directory'),
    );
  }

  /** Writes `FILE.crt` and `FILE.key`. `name` is such as `DNS:shop.test`. */
  selfSigned(file, name, days) {
    return this.run(`openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days ${days} \
      -subj /CN=${file} -addext subjectAltName=${name} -addext basicConstraints=CA:FALSE \
      -keyout ${file}.key -out ${file}.crt`);
  }

  /** An ACME server, for which every name resolves to `site`. Returns the settings of a mesh that uses it. */
  async startPebble(site) {
    const { ip } = this;
    await this.selfSigned("pebble", `IP:${ip}`, 1);
    const pebble = { listenAddress: `${ip}:14000`, certificate: "pebble.crt", privateKey: "pebble.key", httpPort: 80 };
    writeFileSync(join(this.cwd, "pebble.json"), JSON.stringify({ pebble }));
    const listens = (port) => () => this.succeeds(`socat -u /dev/null TCP:${ip}:${port}`);
    await this.serve(
      `exec pebble-challtestsrv -dns01=${ip}:8053 -management=${ip}:8055 \
        -http01= -https01= -tlsalpn01= -defaultIPv6= -defaultIPv4=${site}`,
      listens(8055),
    );
    await this.serve(
      `PEBBLE_VA_NOSLEEP=1 PEBBLE_WFE_NONCEREJECT=0 exec pebble -config pebble.json -dnsserver ${ip}:8053`,
      listens(14000),
    );
    return { "acme-resolver": `${ip}:8053`, "acme-directory": `https://${ip}:14000/dir` };
  }

  /** A program that runs Chromium on this host. */
  chromium() {
    const path = join(this.cwd, "chromium");
    writeFileSync(path, `#!/bin/sh\nexec nsenter ${this.entry} '${findChromium()}' "$@"\n`, { mode: 0o755 });
    return path;
  }

  async remove() {
    for (const script of this.cleanups) await this.succeeds(script);
    await until(`nothing runs on ${this.name}`, () => {
      const pids = shell(`ip netns pids ${this.name}`).split("\n").filter(Boolean);
      if (pids.length > 0) shell(`kill -KILL ${pids.join(" ")} 2>/dev/null || true`);
      return pids.length === 0;
    });
    shell(`ip netns delete ${this.name}`);
  }
}

/** The hosts share a directory. They are removed, with all that runs on them, when the test `t` ends. */
export function startHosts(t) {
  assert(PROGRAM, "MESHNODE_PROGRAM names the binary to test");
  assert.equal(process.getuid(), 0, "test hosts need root");
  const [cwd, hosts] = [mkdtempSync(join(tmpdir(), "dashboard")), []];
  t.after(async () => {
    await Promise.all(hosts.map((it) => it.remove()));
    rmSync(cwd, { recursive: true });
  });
  for (const number of [1, 2]) {
    const name = `dashboard-${process.pid}-${number}`;
    shell(`ip netns add ${name}`);
    hosts.push(new Host(name, `10.99.0.${number}`, cwd));
  }
  const [server, laptop] = hosts;
  shell(`ip -n ${server.name} link add wire type veth peer name wire netns ${laptop.name}`);
  for (const { name, ip } of hosts)
    shell(`ip -n ${name} address add ${ip}/24 dev wire; ip -n ${name} link set wire up; ip -n ${name} link set lo up`);
  return { server, laptop };
}
