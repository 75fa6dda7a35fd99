// A service's latest rollout, as it happens.

import { goesBack } from "../actions.js";
import { path } from "../api.js";
import { chart } from "../chart.js";
import { answerOf, entries, timeline } from "../decisions.js";
import { count, millis, percent, rate, sum } from "../format.js";
import { ago, empty, heading, icon, notices, section, serviceLink, state, table, toneOf, waiting } from "../parts.js";
import { followService, isMoving, rolloutButtons } from "../service.js";
import { followUsage } from "../usage.js";
import { html, nothing, svg } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Decision } from "../decisions.js" */
/** @import { Feed } from "../live.js" */
/** @typedef {{requests: number, errors: number}} Traffic */

const HIDDEN_UNLESS_ASKED = /(^|\.)(environment|driver_options|logging)(\.|$)/;
/** @typedef {Record<"new" | "stable", {traffic?: Traffic | null}>} Evidence */

const SLOTS_SHOWN = 200;

/**
 * The rollout's new revision, and the one that it replaces or rolls back to.
 * @param {Schemas["ServiceStatus"]} status
 * @param {Schemas["RevisionView"][]} revisions
 * @param {Decision[]} decisions
 * @returns {[number, number | undefined]}
 */
function compared({ rollout, revision, tasks }, revisions, decisions) {
  const asked = /** @type {{context?: {rollout?: {previous?: {number: number}}}} | undefined} */ (
    decisions[0]?.question
  );
  const candidates = [
    revision,
    asked?.context?.rollout?.previous?.number,
    ...tasks.map((it) => it.revision),
    revisions.find((it) => it.revision === rollout.revision)?.compared_with,
  ];
  return [rollout.revision, candidates.find((it) => it != null && it !== rollout.revision) ?? undefined];
}

/**
 * @param {Schemas["ServiceStatus"]} status
 * @param {Decision[]} decisions
 */
function steps(status, decisions) {
  const { rollout, tasks } = status;
  const taken = decisions.filter((it) => it.hook === "pace" && answerOf(it).action === "advance").length;
  /** @param {[number, Schemas["TaskStatus"][]]} entry */
  const slot = ([number, its]) => {
    const revisions = its.map(
      (it) => html`<span class=${it.revision === rollout.revision ? "new" : "old"} title=${it.state}>
      ${icon(toneOf(it.state))}rev ${it.revision}<span class="unseen"> ${it.state}</span></span>`,
    );
    return html`<li><small>slot ${number}</small>${revisions}</li>`;
  };
  const live = tasks.filter((it) => it.state !== "stopped" && !it.given_up);
  const failed = rollout.failed + rollout.failed_in_rollback;
  return html`<div class="card">
    <p><b>${rollout.updated} of ${count(rollout.total, "slot")}</b> ${goesBack(status) ? "rolled back" : "updated"}${taken > 0 ? `, ${count(taken, "step")} taken` : ""}${failed > 0 ? `, ${failed} failed` : ""}</p>
    <progress max=${rollout.total || 1} value=${rollout.updated} aria-label="Slots updated"></progress>
    <ol class="steps">${[...Map.groupBy(live, (it) => it.slot)].slice(0, SLOTS_SHOWN).map(slot)}</ol>
  </div>`;
}

/**
 * @param {import("../usage.js").Sample[]} samples
 * @param {[number, number | undefined]} revisions
 * @param {number | undefined} ordered
 */
function share(samples, [fresh, old], ordered) {
  // One second's requests are too few to show a share by.
  const recent = samples.slice(-3);
  const all = sum(recent, (it) => it.all.requests);
  const part = all ? (sum(recent, (it) => it.byRevision.get(fresh)?.requests) ?? 0) / all : undefined;
  if (part == null) {
    return empty(
      html`No traffic right now. Requests are counted only if they come through the ingress or a port with <code>app_protocol: http</code>.`,
    );
  }
  return html`<div class="card">
    <p><b>${percent(part)}</b> of requests go to revision ${fresh}${ordered == null ? "" : `; the judge asked for ${percent(ordered)}`}</p>
    <svg class="share" viewBox="0 0 100 1" preserveAspectRatio="none" aria-hidden="true">${svg`<rect width=${part * 100} height="1"/>`}</svg>
    <p class="ends"><small>new: revision ${fresh}</small><small>${old != null && part < 1 ? `old: revision ${old}, ${percent(1 - part)}` : ""}</small></p>
  </div>`;
}

/**
 * The traffic that the judge last saw. It stays available after the tasks are gone.
 * @param {Decision} judged
 * @param {[number, number | undefined]} revisions
 */
function evidence(judged, [fresh, old]) {
  const question = /** @type {Evidence} */ (judged.question);
  /** @type {(name: string, traffic: Traffic | null | undefined) => unknown[]} */
  const row = (name, traffic) => [
    name,
    traffic?.requests ?? 0,
    traffic?.errors ?? 0,
    percent(traffic?.requests ? traffic.errors / traffic.requests : undefined),
  ];
  return table(
    ["Revision", "Requests", "Errors", "Error rate"],
    [row(`New: revision ${fresh}`, question.new.traffic), row(`Old: revision ${old ?? "–"}`, question.stable.traffic)],
  );
}

/**
 * @param {Feed<Schemas["Difference"][]>} differences
 * @param {Schemas["RevisionView"] | undefined} revision
 * @param {boolean} showsEnv
 * @param {() => void} toggleEnv
 */
function changes({ data, error }, revision, showsEnv, toggleEnv) {
  const toggle = html`<p><button type="button" @click=${toggleEnv}>${showsEnv ? "Hide" : "Show"} environment values</button></p>`;
  if (showsEnv && error) return html`${empty(error.message)}${toggle}`;
  if (error && error.kind !== "unreachable") {
    const names = revision?.changes.length ? `Changed: ${revision.changes.join(", ")}. ` : "";
    return empty(
      `${names}${error.kind === "refused" ? "You need the `deploy` role to see the values." : "One of the two revisions is no longer stored."}`,
    );
  }
  if (!data?.length) return empty(data ? "The two revisions do not differ." : "This is the first revision.");
  /** @param {string | null | undefined} value */
  const cell = (value) => (value == null ? html`<span class="muted">none</span>` : html`<code>${value}</code>`);
  const rows = table(
    ["Key", "Old", "New"],
    data.map((it) => [it.key, cell(it.old), cell(it.new)]),
  );
  return html`${rows}${data.some((it) => HIDDEN_UNLESS_ASKED.test(it.key)) ? toggle : nothing}`;
}

/**
 * @param {import("../main.js").Context} context
 * @param {string} name
 */
export function rolloutPage({ live, button }, name) {
  const { status, why, revisions } = followService(live, name);
  const { samples, series } = followUsage(live, name, status);
  /** @type {string | undefined} */
  let pair;
  /** @type {Feed<Schemas["Difference"][]>} */
  const differences = live.feed(() => pair, { pause: 600_000 });
  /**
   * The two revisions whose environment values were asked for. The next rollout's are hidden again.
   * @type {string | undefined}
   */
  let revealed;

  return () => {
    const service = status.data;
    if (!service || status.error?.kind === "not-found") return waiting(name, status);
    const { rollout } = service;
    /** @param {{at: string}} it */
    const isOfIt = (it) => Date.parse(it.at) >= Date.parse(rollout.started_at);
    const decisions = (why.data?.decisions ?? []).filter(isOfIt);
    const [fresh, old] = compared(service, revisions.data ?? [], decisions);
    const between = old == null ? undefined : path`${name}?from=${old}&to=${fresh}`;
    const showsEnv = between != null && revealed === between;
    const wanted = between && `${showsEnv ? "differences-with-env" : "differences"}/${between}`;
    const toggleEnv = () => {
      revealed = showsEnv ? undefined : between;
      live.redraw();
    };
    if (pair !== wanted) {
      [pair, differences.data, differences.error] = [wanted, undefined, undefined];
      differences.refresh();
    }
    const revision = revisions.data?.find((it) => it.revision === fresh);
    const judged = decisions.findLast((it) => it.hook === "judge");
    const began = {
      at: rollout.started_at,
      tone: /** @type {const} */ ("quiet"),
      content: `The rollout of revision ${fresh} started`,
    };
    /** @param {keyof import("../usage.js").Totals} key */
    const both = (key) => [
      series(`new: ${fresh}`, key, fresh),
      ...(old == null ? [] : [series(`old: ${old}`, key, old)]),
    ];
    /** @type {import("../parts.js").Notice[]} */
    const problems = [
      ...(rollout.reason
        ? [
            {
              tone: toneOf(rollout.state),
              title: `Rollout ${rollout.state.replaceAll("-", " ")}`,
              reason: rollout.reason,
            },
          ]
        : []),
      ...rollout.incidents.slice(-3).map(({ slot, revision, failure }) => ({
        tone: toneOf("failed"),
        title: `Slot ${slot} failed on revision ${revision}`,
        reason: failure.message,
        output: failure.output,
      })),
      ...(isMoving(rollout)
        ? service.waiting_for.map((reason) => ({ tone: toneOf("wait"), title: "Waiting for", reason }))
        : []),
    ];
    return html`${heading([html`<a href="#/">Overview</a>`, serviceLink(name)], `Rollout of revision ${fresh}`, state(rollout.state), rolloutButtons(button, service, revisions.data, why.data))}
      <p class="lead">Started ${ago(rollout.started_at)}${old != null ? `, from revision ${old}` : ""}.</p>
      ${notices(problems)}
      <div class="columns">
        ${section("Steps", steps(service, decisions))}
        ${section("Share of traffic", share(samples, [fresh, old], judged && isMoving(rollout) ? answerOf(judged).share : undefined))}
      </div>
      ${section("New and old compared", html`<div class="charts">${chart("Requests", both("requests"), rate)}${chart("Errors", both("errors"), percent)}${chart("Median latency", both("median"), millis)}</div>`)}
      <div class="columns">
        ${section("Timeline", timeline([began, ...entries(name, why.data?.decisions ?? []).filter(isOfIt)]))}
        <div>
          ${section("What changed", changes(differences, revision, showsEnv, toggleEnv))}
          ${judged && answerOf(judged).action !== "wait" ? section("Evidence", evidence(judged, [fresh, old])) : nothing}
        </div>
      </div>`;
  };
}
