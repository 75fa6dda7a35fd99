// One service: its slots, its load, its addresses, its bindings and its output.

import { remove, scale } from "../actions.js";
import { path } from "../api.js";
import { bindings } from "../bindings.js";
import { scheduleCharts, serviceCharts } from "../charts.js";
import { entries, timeline } from "../decisions.js";
import { failureTitle, lastOutput } from "../failures.js";
import { bytes, count, percent } from "../format.js";
import { healthBadge, healthNotices } from "../health.js";
import { logs } from "../logs.js";
import {
  ago,
  empty,
  facts,
  heading,
  nodeLink,
  notices,
  prose,
  section,
  state,
  table,
  tag,
  to,
  waiting,
} from "../parts.js";
import { failureOf, rolloutList, rolloutState, titleOf } from "../rollouts.js";
import { runList, runSummary } from "../runs.js";
import { approvalNotices, approvers, followService, isApproval, rolloutButtons } from "../service.js";
import { undo } from "../steering.js";
import { followUsage } from "../usage.js";
import { html, nothing } from "../vendor/lit-html.js";
import { volumeTable } from "../volumes.js";

/** @import { Schemas } from "../api.js" */
/** @import { Feed } from "../live.js" */
/** @import { Notice } from "../parts.js" */

const DECISIONS_SHOWN = 6;
const TASKS_SHOWN = 300;

/**
 * @param {Schemas["ServiceStatus"]} status
 * @returns {Notice[]}
 */
function protectionNotices({ replication, state }) {
  const isServing =
    replication?.primary != null &&
    !["deploying", "idle", "suspended", "sleeping", "waking", "removing"].includes(state);
  const reason = "No replica could safely take over if the primary's node were lost now.";
  return isServing && !replication.protected
    ? [{ tone: "warning", title: "The service is not protected", reason }]
    : [];
}

/**
 * @param {Schemas["ServiceStatus"]} status
 * @param {Schemas["Why"]} [why]
 * @returns {Notice[]}
 */
function details({ rollout }, why) {
  /** @type {(tone: Notice["tone"], title: string, reason: string | null | undefined) => Notice[]} */
  const ifAny = (tone, title, reason) => (reason ? [{ tone, title, reason }] : []);
  /** @type {(problem: Schemas["Problem"]) => Notice} */
  const failing = (problem) => ({
    tone: problem.state === "running" ? "warning" : "bad",
    title: failureTitle(problem),
    reason: problem.failure.message,
    output: lastOutput(problem),
  });
  const awaited = why?.waiting_for?.split("\n").filter((it) => !isApproval(it));
  return [
    ...approvalNotices(rollout),
    ...(why?.problems ?? []).map(failing),
    ...ifAny("busy", "Waiting for", awaited?.join("\n")),
    ...(why?.ingress ?? []).flatMap((it) => ifAny("warning", "Ingress", it)),
    ...(why?.backups ?? []).flatMap((it) => ifAny("bad", "Backup", it)),
  ];
}

/**
 * @param {Schemas["ServiceStatus"]} status
 * @param {Schemas["TaskStats"][]} [stats]
 */
function slots({ tasks, name }, stats = []) {
  if (tasks.length === 0) return empty("This service has no tasks.");
  const usage = new Map(stats.map((it) => [it.task, it]));
  /** @param {Schemas["TaskStatus"]} task */
  const slot = (task) => {
    const [used, note] = [usage.get(task.id), task.progress ?? (task.state === "running" ? undefined : task.error)];
    return html`<li>
      <b>${name}.${task.slot}</b>${state(task.state)}
      <small>revision ${task.revision}${task.role && `, ${task.role}`}${task.restarts > 0 ? `, ${count(task.restarts, "restart")}` : ""}</small>
      <small>${used ? `${percent(used.cpu)} · ${bytes(used.memory_bytes)}` : ""}</small>
      ${note ? html`<p>${prose(note)}</p>` : nothing}
    </li>`;
  };
  const shown = tasks
    .toSorted((a, b) => Number(a.state === "running") - Number(b.state === "running"))
    .slice(0, TASKS_SHOWN);
  const byNode = [
    ...Map.groupBy(
      shown.sort((a, b) => a.slot - b.slot),
      (it) => it.node ?? "",
    ),
  ].sort(([a], [b]) => a.localeCompare(b));
  return html`<div class="slots">${byNode.map(([node, its]) => html`<div class="card"><h3>${node ? nodeLink(node) : "Not placed"}</h3><ul>${its.map(slot)}</ul></div>`)}</div>
    ${tasks.length > TASKS_SHOWN ? html`<p class="muted">And ${count(tasks.length - TASKS_SHOWN, "other task")}.</p>` : nothing}`;
}

/**
 * @param {Schemas["ServiceStatus"]} status
 * @param {string[]} ports
 * @param {Schemas["IngressView"][]} rules
 */
function addresses({ project, name }, ports, rules) {
  /** @type {(rule: Schemas["IngressView"]) => [string, unknown]} */
  const route = ({ tls, host, path, expires_at, issuer }) => [
    "Ingress",
    html`<code>${tls === "off" ? "http" : "https"}://${host}${path}</code>${expires_at && html` <small>certificate from ${issuer}, expires ${ago(expires_at)}</small>`}`,
  ];
  const own = rules.filter((it) => it.project === project && it.service === name);
  const routes = own.filter((it) => !it.like).map(route);
  const added = own.length - routes.length;
  if (added > 0) routes.push(["Added hosts", html`${added}; <code>meshnode ingress ls</code> lists them`]);
  /** @type {[string, unknown][]} */
  const published = ports.map((it) => ["Port", html`<code>${it}</code>`]);
  const hint =
    routes.length + published.length === 0
      ? html`<p class="muted">This service is not reachable from outside the mesh. Add <code>ports</code> or <code>x-mesh.ingress</code>.</p>`
      : nothing;
  return html`<div class="card">${facts([...routes, ...published, ["Name within the project", html`<code>${name}</code>`]])}${hint}</div>`;
}

/** @param {Schemas["ServiceStatus"]} status */
function copies({ name, tasks, replication }) {
  if (!replication || tasks.length === 0) return nothing;
  /** @param {number | null | undefined} it */
  const lag = (it) => (it != null && it < 2 ** 20 ? count(it, "byte") : bytes(it));
  /** @param {Schemas["TaskStatus"]} task */
  const row = (task) => [
    `${name}.${task.slot}`,
    task.primary ? html`<b>primary</b>` : "replica",
    nodeLink(task.node),
    // A copy that is not keeping up makes its task `starting`, and says more than that does.
    state(["running", "starting"].includes(task.state) ? (task.copy ?? "unknown") : task.state),
    lag(task.lag_bytes),
  ];
  const isProtected = replication.protected && replication.primary != null;
  return section(
    "Replication",
    table(["Slot", "Role", "Node", "State", "Lag"], tasks.map(row)),
    html`<span class="muted">Term ${replication.term}, ${isProtected ? "protected" : "not protected"}</span>`,
  );
}

/**
 * @param {import("../main.js").Context} context
 * @param {string} name
 */
export function servicePage({ live, button }, name) {
  const { status, why, revisions } = followService(live, name);
  const usage = followUsage(live, name, status);
  const [charts, chartsOfRuns] = [serviceCharts(live, name, usage, why), scheduleCharts(live, name)];
  /** @type {Feed<Schemas["ServiceView"][]>} */
  const listed = live.feed(path`services?service=${name}`, { pause: 30_000 });
  /** @type {Feed<Schemas["IngressView"][]>} */
  const ingress = live.feed("ingress", { pause: 30_000 });
  /** @type {Feed<Schemas["VolumeView"][]>} */
  const volumes = live.feed("volumes", {
    // Only a service that has a volume needs the age of its standby copies.
    pause: (all) => Math.max(ownVolumes(all).length > 0 ? 5_000 : 30_000, 30 * all.length),
  });
  /** @param {Schemas["VolumeView"][]} all */
  const ownVolumes = (all) => all.filter((it) => it.used_by.includes(name));
  const output = logs(live, name);

  return () => {
    const service = status.data;
    if (!service || status.error?.kind === "not-found") return waiting(name, status);
    const { rollout, schedule } = service;
    const ports = listed.data?.find((it) => it.id === service.id)?.ports ?? [];
    const mounted = ownVolumes(volumes.data ?? []);
    const decisions = entries(name, why.data?.decisions ?? []).slice(-DECISIONS_SHOWN);
    /** @param {Schemas["RevisionView"]} it */
    const revisionRow = (it) => [
      html`${it.revision} ${it.current ? html`<span class="tag">current</span>` : nothing} ${it.stable ? html`<span class="tag">stable</span>` : nothing} ${failureOf(service, it.revision) ? html`<span class="tag">failed</span>` : nothing}`,
      html`${ago(it.created_at)}${it.actor && html` <small>by ${it.actor}</small>`}`,
      it.changes.join(", ") || "–",
      it.current ? "–" : button(undo(service, it.revision), "deploy", `Roll back to ${it.revision}`),
    ];
    const actions = [
      rolloutButtons(button, service, revisions.data, why.data),
      service.global || schedule ? nothing : button(scale(service)),
      button(remove(service)),
    ];
    return html`${heading([html`<a href="#/">Overview</a>`, service.project], service.name, html`${healthBadge(service)}${service.state === "degraded" ? nothing : tag(service.state)}`, actions)}
      <p class="lead">
        ${schedule ? runSummary(schedule) : `${service.healthy} of ${count(service.replicas, "slot")} healthy, on revision ${service.revision}.`}
        <a href=${to("rollouts", service.project, service.name)}>${titleOf(rollout)}</a>: ${rolloutState(service, rollout)}
        ${approvers(rollout)}
        ${why.data?.scaling && html`<br>Scaling: ${prose(why.data.scaling)}`}
      </p>
      ${notices([...healthNotices("The service", service), ...protectionNotices(service), ...details(service, why.data)])}
      ${copies(service)}
      ${schedule ? runList(schedule) : charts()}
      ${schedule && service.tasks.length === 0 ? nothing : section("Slots", slots(service, usage.stats.data))}
      ${mounted.length > 0 ? section("Volumes", volumeTable(mounted)) : nothing}
      <div class="columns">
        ${section("Addresses", addresses(service, ports, ingress.data ?? []))}
        ${section("Bindings", bindings(service))}
      </div>
      ${output()}
      ${schedule ? chartsOfRuns() : nothing}
      ${section("Rollouts", rolloutList(name, service))}
      <div class="columns">
        ${section("Latest decisions", decisions.length > 0 ? timeline(decisions) : empty("No policy decisions yet."))}
        ${section("Revisions", table(["Revision", "Created", "Changed", "Action"], (revisions.data ?? []).toReversed().map(revisionRow)))}
      </div>`;
  };
}
