// The rollouts that a service keeps: their names, their addresses, and which decisions are theirs.

import { ago, prose, state, table, to } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Decision } from "./decisions.js" */
/** @typedef {Schemas["ServiceStatus"]} Status */

/**
 * The latest rollout, or an earlier one. An older node records no `origin`, and so no times.
 * @typedef {Schemas["PastRollout"] & {startedAt?: string, nextStartedAt?: string, isLatest: boolean}} Kept
 */

const FAILED = ["aborted", "unstable", "rolled-back", "rollback-failed"];

/** @param {Pick<Schemas["RolloutStatus"], "state">} rollout */
export const isMoving = ({ state }) => ["deploying", "updating", "rolling-back"].includes(state);

/** @param {Schemas["RolloutStatus"]} rollout */
export const isActive = (rollout) => isMoving(rollout) || rollout.state === "paused";

/**
 * Whether the latest rollout has turned away from the revision that was submitted.
 * @param {Status} status
 */
export function isRollback({ rollout, revision }) {
  if (rollout.origin?.undo) return false;
  const target = rollout.target ?? (rollout.state === "paused" ? revision : rollout.revision);
  return rollout.state.includes("back") || target !== rollout.revision;
}

/**
 * Oldest first.
 * @param {Status} status
 * @returns {Kept[]}
 */
export function keptRollouts({ past_rollouts, rollout }) {
  const starts = [...past_rollouts.map((it) => it.origin?.started_at), rollout.started_at];
  return [...past_rollouts, rollout].map((it, at) => ({
    ...it,
    startedAt: starts[at],
    nextStartedAt: starts[at + 1],
    isLatest: it === rollout,
  }));
}

/** @param {Schemas["PastRollout"]} rollout */
export const titleOf = ({ revision, origin }) => `${origin?.undo ? "Undo to" : "Rollout of"} revision ${revision}`;

/**
 * A scheduled service's rollout completes without running anything, so that is no sign of success.
 * @param {Status} status
 * @param {Pick<Kept, "state">} rollout
 */
export const rolloutState = ({ schedule }, rollout) =>
  schedule && rollout.state === "completed" ? state("deployed", "quiet") : state(rollout.state);

/**
 * @param {string} service
 * @param {Schemas["PastRollout"]} rollout
 */
export const rolloutAddress = (service, { id }) => to("rollouts", ...service.split("/"), id);

/** @type {(service: string, rollout: Schemas["PastRollout"]) => unknown} */
export const rolloutLink = (service, rollout) =>
  html`<a href=${rolloutAddress(service, rollout)}>${titleOf(rollout)}</a>`;

/**
 * What a decision's question says of the rollout that it was asked in.
 * @param {Decision | undefined} decision
 */
export function rolloutFacts(decision) {
  /** @typedef {{revision?: {number: number}, previous?: {number: number}, trigger?: string}} Facts */
  return /** @type {{context?: {rollout?: Facts}} | undefined} */ (decision?.question)?.context?.rollout;
}

/**
 * Whether the decision was made between this rollout's start and the next one's.
 * @param {Kept} rollout
 * @param {Decision} decision
 */
export function owns({ revision, startedAt, nextStartedAt, isLatest }, decision) {
  // `admit` is asked about a deploy before its rollout starts, and so during the one before.
  if (decision.hook === "admit") return false;
  const at = Date.parse(decision.at);
  if ((startedAt && at < Date.parse(startedAt)) || (nextStartedAt && at >= Date.parse(nextStartedAt))) return false;
  if (startedAt && (nextStartedAt || isLatest)) return true;
  const facts = rolloutFacts(decision);
  return (facts?.trigger === "rollback" ? facts.previous : facts?.revision)?.number === revision;
}

/**
 * The last rollout in which `revision` failed, unless one of it has completed since. An undo that
 * completes proves nothing, because it is not judged.
 * @param {Status} status
 * @param {number} revision
 */
export function failureOf(status, revision) {
  /** @param {Kept} it */
  const hasFailed = (it) =>
    FAILED.includes(it.state) ||
    (it.isLatest && isRollback(status)) ||
    // A rollback that the next rollout cut short has only its reason to show for it.
    (it.state === "superseded" && !!it.reason && it.reason !== "paused by an operator");
  const last = keptRollouts(status).findLast(
    (it) => it.revision === revision && (hasFailed(it) || (it.state === "completed" && !it.origin?.undo)),
  );
  return last && hasFailed(last) ? last : undefined;
}

/**
 * @param {string} service
 * @param {Status} status
 * @param {Kept} [shown] The one whose page this is.
 */
export function rolloutList(service, status, shown) {
  /** @param {Kept} it */
  const row = (it) => [
    html`${it.id === shown?.id ? html`<b>${titleOf(it)}</b>` : rolloutLink(service, it)} ${it.isLatest ? html`<span class="tag">latest</span>` : nothing}`,
    rolloutState(status, it),
    html`${it.startedAt ? ago(it.startedAt) : "–"}${it.origin?.actor && html` <small>by ${it.origin.actor}</small>`}`,
    prose(it.reason) ?? "–",
  ];
  return html`<div class="rollouts">${table(["Rollout", "State", "Started", "Reason"], keptRollouts(status).toReversed().map(row))}</div>`;
}
