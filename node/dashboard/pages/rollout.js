// One of a service's rollouts: the latest as it happens, or what is kept of an earlier one.

import { followChanges } from "../changes.js";
import { chart } from "../chart.js";
import { answerOf, entries, timeline } from "../decisions.js";
import { evidence } from "../evidence.js";
import { count, millis, percent, rate } from "../format.js";
import { ago, empty, heading, icon, notices, section, serviceLink, state, toneOf, waiting } from "../parts.js";
import {
  isActive,
  isMoving,
  isRollback,
  keptRollouts,
  owns,
  rolloutAddress,
  rolloutFacts,
  rolloutLink,
  rolloutList,
  rolloutState,
  titleOf,
} from "../rollouts.js";
import { approvalNotices, approvers, followService, isApproval, rolloutButtons } from "../service.js";
import { share } from "../share.js";
import { followUsage } from "../usage.js";
import { html, nothing } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Decision } from "../decisions.js" */
/** @import { Notice } from "../parts.js" */
/** @import { Kept } from "../rollouts.js" */

const SLOTS_SHOWN = 200;

/**
 * The revision that a rollout replaces, or rolls back to. Tasks come last, as a third revision may have some.
 * @param {Kept} rollout
 * @param {Schemas["ServiceStatus"]} status
 * @param {Schemas["RevisionView"][]} revisions
 * @param {Decision[]} decisions
 */
function oldRevision({ revision, isLatest, origin }, status, revisions, decisions) {
  const candidates = [
    isLatest ? status.rollout.target : undefined,
    decisions.findLast((it) => it.comparison)?.comparison?.stable_revision,
    ...decisions.map((it) => rolloutFacts(it)?.previous?.number),
    isLatest ? status.revision : undefined,
    origin?.undo ? undefined : revisions.find((it) => it.revision === revision)?.compared_with,
    ...(isLatest ? status.tasks.map((it) => it.revision) : []),
  ];
  return candidates.find((it) => it != null && it !== revision) ?? undefined;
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
    <p><b>${rollout.updated} of ${count(rollout.total, "slot")}</b> ${isRollback(status) || rollout.origin?.undo ? "rolled back" : "updated"}${taken > 0 ? `, ${count(taken, "step")} taken` : ""}${failed > 0 ? `, ${failed} failed` : ""}</p>
    <progress max=${rollout.total || 1} value=${rollout.updated} aria-label="Slots updated"></progress>
    <ol class="steps">${[...Map.groupBy(live, (it) => it.slot)].slice(0, SLOTS_SHOWN).map(slot)}</ol>
  </div>`;
}

/**
 * @param {Kept} kept
 * @param {Schemas["ServiceStatus"]} status
 * @returns {Notice[]}
 */
function problems({ state, reason, origin, isLatest }, { rollout, waiting_for }) {
  const title = `${origin?.undo ? "Undo" : "Rollout"} ${state.replaceAll("-", " ")}`;
  const outcome = reason ? [{ tone: toneOf(state), title, reason }] : [];
  if (!isLatest) return outcome;
  return [
    ...outcome,
    ...approvalNotices(rollout),
    ...rollout.incidents.slice(-3).map(({ slot, revision, failure }) => ({
      tone: toneOf("failed"),
      title: `Slot ${slot} failed on revision ${revision}`,
      reason: failure.message,
      output: failure.output,
    })),
    ...(isMoving(rollout)
      ? waiting_for
          .filter((it) => !isApproval(it))
          .map((reason) => ({ tone: toneOf("wait"), title: "Waiting for", reason }))
      : []),
  ];
}

/**
 * The latest rollout's tasks and traffic.
 * @param {Schemas["ServiceStatus"]} status
 * @param {Decision[]} decisions
 * @param {number | undefined} old
 * @param {ReturnType<typeof followUsage>} usage
 */
function progress(status, decisions, old, { samples, series }) {
  const { rollout } = status;
  const judged = decisions.findLast((it) => it.hook === "judge");
  // An older node does not say what the share is held to.
  const asked = judged && !rollout.origin && isMoving(rollout) ? answerOf(judged).share : undefined;
  /** @param {keyof import("../usage.js").Totals} key */
  const both = (key) => [
    series(`new: ${rollout.revision}`, key, decisions, rollout.revision),
    ...(old == null ? [] : [series(`old: ${old}`, key, decisions, old)]),
  ];
  return html`<div class="columns">
      ${section("Steps", steps(status, decisions))}
      ${section("Share of traffic", share(samples, [rollout.revision, old], rollout.share ?? asked))}
    </div>
    ${section("New and old compared", html`<div class="charts">${chart("Requests", both("requests"), rate)}${chart("Errors", both("errors"), percent)}${chart("Median latency", both("median"), millis)}</div>`)}`;
}

/**
 * @param {import("../main.js").Context} context
 * @param {string} name
 * @param {string} [id] By default, the page follows whichever rollout is the latest.
 */
export function rolloutPage({ live, button }, name, id) {
  const { status, why, revisions } = followService(live, name);
  const usage = followUsage(
    live,
    name,
    status,
    () => id == null || !status.data || id === String(status.data.rollout.id),
  );
  const changes = followChanges(live, name, revisions);
  const above = [html`<a href="#/">Overview</a>`, serviceLink(name)];

  return () => {
    const service = status.data;
    if (!service || status.error?.kind === "not-found") return waiting(name, status);
    const rollout = keptRollouts(service).findLast((it) => id == null || String(it.id) === id);
    const all = section("Rollouts", rolloutList(name, service, rollout));
    if (!rollout)
      return html`${heading(above, "Rollout")}${empty("This rollout is not stored. A service keeps only its most recent rollouts.")}${all}`;

    const { isLatest, startedAt, origin } = rollout;
    const decisions = (why.data?.decisions ?? []).filter((it) => owns(rollout, it));
    const latest = isLatest ? service.rollout : undefined;
    const old = oldRevision(rollout, service, revisions.data ?? [], decisions);
    const comparison = latest?.comparison ?? decisions.findLast((it) => it.comparison)?.comparison;
    const verdict = latest?.verdict === "waiting" && !isActive(latest) ? undefined : latest?.verdict;
    const events = entries(name, why.data?.decisions ?? [], (it) => decisions.includes(it));
    if (startedAt)
      events.unshift({ at: startedAt, tone: "quiet", content: `The ${titleOf(rollout).toLowerCase()} started` });
    return html`${heading(above, titleOf(rollout), rolloutState(service, rollout), isLatest ? rolloutButtons(button, service, revisions.data, why.data) : nothing)}
      <p class="lead">
        Started${startedAt && html` ${ago(startedAt)}`}${origin?.actor && ` by ${origin.actor}`}${old != null ? `, from revision ${old}` : ""}.
        ${verdict ? html`Verdict: ${state(verdict)}.` : nothing}
        ${latest ? approvers(latest) : nothing}
        ${isLatest ? nothing : html`This is an earlier rollout. The latest is ${rolloutLink(name, service.rollout)}.`}
        ${isLatest && id == null ? html`<a href=${rolloutAddress(name, rollout)}>Link to this rollout</a>` : nothing}
      </p>
      ${notices(problems(rollout, service))}
      ${isLatest ? progress(service, decisions, old, usage) : nothing}
      ${comparison ? section("Evidence", evidence(comparison)) : nothing}
      <div class="columns">
        ${section("Timeline", html`${events.length > 0 ? timeline(events) : nothing}${isLatest ? nothing : html`<p class="muted">A service keeps only its most recent decisions, so some may be missing.</p>`}`)}
        ${section("What changed", changes(rollout.revision, old))}
      </div>
      ${all}`;
  };
}
