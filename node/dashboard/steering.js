// The changes that the dashboard can make to a rollout. Each acts only on the one that its dialog names.

import { get, path, post } from "./api.js";
import { command, count, fullName, percent } from "./format.js";
import { icon, prose } from "./parts.js";
import { failureOf, isActive, isRollback, titleOf } from "./rollouts.js";
import { html } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Action } from "./dialog.js" */
/** @typedef {Schemas["ServiceStatus"]} Status */

/**
 * The mesh refuses this if another rollout has begun since `status`, or if that one has turned back.
 * @param {string} verb
 * @param {Status} status
 * @param {number} [to]
 */
function steer(verb, status, to) {
  const { id, target } = status.rollout;
  const query = Object.entries({ rollout: id, target, to }).filter(([, value]) => value != null);
  return post(`${path`v1/rollouts/${verb}/${fullName(status)}`}?${query.map((it) => it.join("=")).join("&")}`, null);
}

/**
 * Such as "rollout of revision 2".
 * @param {Status} status
 */
function course(status) {
  const { revision, target } = status.rollout;
  if (!isRollback(status)) return titleOf(status.rollout).toLowerCase();
  return `rollback of revision ${revision}${target != null && target !== revision ? ` to revision ${target}` : ""}`;
}

/**
 * @param {string} verb
 * @param {Status} status
 * @param {unknown[]} effects
 * @returns {Action}
 */
function simple(verb, status, effects) {
  const [name, word] = [fullName(status), verb.toLowerCase()];
  const plan = () => ({ effects, command: command("rollout", word, name), apply: () => steer(word, status) });
  return { verb, subject: name, plan };
}

/** @type {(status: Status) => Action} */
export function pause(status) {
  const { updated, total, share, revision } = status.rollout;
  return simple("Pause", status, [
    `The ${course(status)} will pause, with ${updated} of ${count(total, "slot")} updated.`,
    "All tasks keep running, and keep their shares of the traffic.",
    ...(share == null ? [] : [`Revision ${revision} is now held to ${percent(share)} of requests.`]),
  ]);
}

/** @type {(status: Status) => Action} */
export function resume(status) {
  const { updated, total, state, reason } = status.rollout;
  const fate = ["aborted", "rollback-failed"].includes(state) ? "will be retried" : "will continue";
  return simple("Resume", status, [
    `The ${course(status)} ${fate}, with ${count(total - updated, "slot")} left.`,
    ...(reason ? [`Why it stopped: ${reason}`] : []),
  ]);
}

/** @type {(status: Status) => Action} */
export function promote(status) {
  const { updated, total, state } = status.rollout;
  return simple("Promote", status, [
    `The ${course(status)} will pass without waiting for its judge, with ${count(total - updated, "slot")} left.`,
    state === "paused"
      ? "It stays paused until it is resumed."
      : "Its share will no longer be limited, so traffic will be spread evenly over the tasks.",
    "The judge can still roll it back until the rollout ends.",
  ]);
}

/** @type {(status: Status) => Action} */
export function approve(status) {
  const { awaited_approval, approvals, state } = status.rollout;
  return simple("Approve", status, [
    `Your approval of the ${course(status)} will be recorded, and cannot be withdrawn.`,
    `Why it waits: ${awaited_approval}`,
    ...(approvals?.length ? [`Approved so far by ${approvals.join(", ")}.`] : []),
    state === "paused"
      ? "It stays paused until it is resumed."
      : "It will continue once it has enough approvals, unless another policy holds it.",
  ]);
}

/** @type {(status: Status, chosen?: number) => Action} */
export function undo(status, chosen) {
  const name = fullName(status);
  const plan = async () => {
    /** @type {Schemas["RevisionView"][]} */
    const revisions = await get(path`revisions/${name}`);
    const target = revisions.find((it) => (chosen == null ? it.undo_target : it.revision === chosen));
    if (!target)
      return { effects: ["There is no stable revision to roll back to."], command: command("rollout", "undo", name) };
    const others = revisions.filter((it) => it !== target && it.slots > 0);
    /** @type {Schemas["Difference"][]} */
    const differences = await get(path`differences/${name}?from=${status.revision}&to=${target.revision}`).catch(
      () => [],
    );
    const failure = failureOf(status, target.revision);
    const effects = [
      isActive(status.rollout) ? `This ends the ${course(status)}.` : `This follows the ${course(status)}.`,
      html`The service will roll back to revision ${target.revision}, which runs <code>${target.runs}</code>.`,
      failure &&
        html`<b>${icon("warning")} Revision ${target.revision} has failed before, and an undo is not judged.</b> ${prose(failure.reason)}`,
      target.runs_again && html`<b>That revision has already run to completion, and will run again.</b>`,
      ...others.map((it) => `${count(it.slots, "slot")} of revision ${it.revision} will get a new task.`),
      ...differences.map(
        (it) =>
          html`<code>${it.key}</code> changes from <code>${it.old ?? "(none)"}</code> to <code>${it.new ?? "(none)"}</code>.`,
      ),
    ].filter(Boolean);
    // Name the revision, so that the target is the one that the dialog showed.
    const apply = () => steer("undo", status, target.revision);
    return { effects, command: command("rollout", "undo", name, "--to", target.revision), apply };
  };
  return { verb: "Undo", subject: name, plan };
}
