// The list of nodes, and the page of one node.

import { activate, drain } from "../actions.js";
import { nodeCharts } from "../charts.js";
import { bytes, count, fullName, percent, rate } from "../format.js";
import { healthBadge, healthNotices, worstFirst } from "../health.js";
import {
  empty,
  facts,
  heading,
  nodeLink,
  notices,
  prose,
  section,
  serviceLink,
  table,
  tag,
  to,
  waiting,
} from "../parts.js";
import { statsPause, total } from "../usage.js";
import { html, nothing } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Feed, Live } from "../live.js" */
/** @import { Context } from "../main.js" */
/** @typedef {Schemas["NodeView"]} Node */

/** @param {Node} node */
const role = ({ leader, voter }) => (leader ? "leader" : voter ? "voter" : "member");

/** @param {Node} node */
const availabilityOf = ({ availability, tasks }) =>
  availability === "drained" && tasks > 0 ? `draining, ${count(tasks, "task")} left` : availability;

/** @param {Node} node */
const condition = (node) => html`${node.state} ${node.availability === "active" ? nothing : tag(availabilityOf(node))}`;

/** @type {(button: Context["button"], node: Node) => unknown} */
const action = (button, node) =>
  button(["drained", "removing"].includes(node.availability) ? activate(node) : drain(node), "admin");

/** @param {Schemas["VolumeView"]} volume */
const standbysOf = (volume) => (volume.standbys ?? []).map((it) => it.node);

/**
 * What would happen if the node died now.
 * @param {Schemas["NodeRisk"]} risk
 */
function consequences({ loses, stops, loses_quorum }) {
  const all = [...loses, ...stops].map((it) => it.message);
  if (loses_quorum) all.push("the mesh would have no quorum");
  return all.length > 0 ? all.map((it) => html`<div>${prose(it)}</div>`) : "Nothing would stop or be lost.";
}

/** @param {Node[]} nodes */
export const nodeNotices = (nodes) =>
  nodes.toSorted(worstFirst).flatMap((it) => healthNotices(html`Node ${nodeLink(it.name)}`, it));

/** @param {Live} live */
function follow(live) {
  /** @type {Feed<Schemas["TaskStats"][]>} */
  const stats = live.feed("stats", { pause: (tasks) => 2_000 + statsPause(tasks) });
  /** @type {Feed<Schemas["VolumeView"][]>} */
  const volumes = live.feed("volumes", { pause: 30_000 });
  /** @type {Feed<Schemas["NodeRisk"][]>} */
  const risks = live.feed("risks", { pause: 10_000 });
  return {
    /** @param {Node} node */
    riskOf: (node) => risks.data?.find((it) => it.node === node.name && !node.successor),
    /** @param {Node} node */
    tasksOn: (node) => stats.data?.filter((it) => it.node === node.name && !node.successor),
    /** @param {Node} node */
    volumesOn: (node) =>
      volumes.data?.filter((it) => [...it.nodes, ...it.unused_copies, ...standbysOf(it)].includes(node.name)),
  };
}

/** @param {Context} context */
export function nodesPage({ live, nodes, button }) {
  const { tasksOn, volumesOn, riskOf } = follow(live);
  /** @param {Node} node */
  const row = (node) => {
    const { cpu, memory } = total(tasksOn(node) ?? []);
    return [
      nodeLink(node.name),
      healthBadge(node),
      condition(node),
      role(node),
      node.version,
      percent(cpu),
      bytes(memory),
      node.tasks,
      volumesOn(node)?.length ?? "–",
      action(button, node),
    ];
  };
  return () => {
    if (!nodes.data) return waiting("Nodes", nodes);
    const join = `meshnode start --join ${nodes.data[0]?.address} --token-file FILE`;
    const advice = html`A mesh needs three nodes to survive losing one. On another host, put the output of <code>meshnode token</code> in a file, and run:`;
    const risks = nodes.data.flatMap((it) => riskOf(it) ?? []).map((it) => [nodeLink(it.node), consequences(it)]);
    return html`${heading([], "Nodes")}
      <p class="lead">CPU and memory are totals for each node's tasks. 100% is one core. A node's page has charts of its whole host.</p>
      ${notices(nodeNotices(nodes.data))}
      ${table(["Node", "Health", "State", "Role", "Version", "CPU", "Memory", "Tasks", "Volumes", "Action"], nodes.data.map(row))}
      ${risks.length > 0 ? section("If a node died now", table(["Node", "What would stop or be lost"], risks)) : nothing}
      ${nodes.data.length < 3 ? empty(advice, join) : nothing}`;
  };
}

/**
 * @param {Context} context
 * @param {string} name
 */
export function nodePage({ live, nodes, button }, name) {
  const { tasksOn, volumesOn, riskOf } = follow(live);
  const charts = nodeCharts(live, name);
  const above = [html`<a href="#/nodes">Nodes</a>`];
  return () => {
    if (!nodes.data) return waiting(name, nodes);
    const node =
      nodes.data.find((it) => it.name === name && !it.successor) ?? nodes.data.find((it) => it.name === name);
    if (!node) return html`${heading(above, name)}${empty("The mesh has no node with this name.")}`;
    const [tasks, volumes, risk] = [tasksOn(node), volumesOn(node), riskOf(node)];
    /** @param {Schemas["VolumeView"]} volume */
    const copy = (volume) => (standbysOf(volume).includes(name) ? "a standby copy" : "an unused copy");
    const taskRows = tasks?.map((it) => [
      html`<a href=${to("services", it.project, it.service)}>${fullName(it)}.${it.slot}</a>`,
      percent(it.cpu),
      bytes(it.memory_bytes),
      rate(it.requests_per_second),
    ]);
    const volumeRows = volumes?.map((it) => [
      it.name,
      it.used_by.length > 0 ? it.used_by.map((user) => html`${serviceLink(user)} `) : "–",
      it.moving_to ? `moving to ${it.moving_to}` : it.nodes.includes(name) ? "–" : copy(it),
    ]);
    const unknown = Object.entries(node.unknown_tasks).map(([id, what]) => ({
      tone: /** @type {const} */ ("warning"),
      title: "This node runs a task that is unknown to the mesh",
      reason: html`${what}. Stop it with <code>meshnode stop ${id}</code>.`,
    }));
    const noTasks =
      node.state === "lost"
        ? `This node had ${count(node.tasks, "task")} when it was lost.`
        : tasks
          ? "No tasks run on this node."
          : "Measuring…";
    return html`${heading(above, name, html`${healthBadge(node)}<span class="muted">${condition(node)}</span>`, action(button, node))}
      ${notices([...healthNotices("The node", node), ...unknown])}
      <div class="card">${facts([
        ["Role", role(node)],
        ["Address", html`<code>${node.address}</code>`],
        ["Version", `${node.version}, up to format ${node.format}`],
        ["Containers", node.engine ? "Container engine available" : "No container engine; runs only processes"],
        [
          "Labels",
          Object.entries(node.labels)
            .map(([key, value]) => `${key}=${value}`)
            .join(", "),
        ],
        ["If it died now", risk && consequences(risk)],
      ])}</div>
      ${charts()}
      <div class="columns">
        ${section("Tasks", taskRows?.length ? table(["Task", "CPU", "Memory", "Requests"], taskRows) : empty(noTasks))}
        ${section("Volumes", volumeRows?.length ? table(["Volume", "Used by", "Notes"], volumeRows) : empty("No volumes are on this node."))}
      </div>`;
  };
}
