// The data and buttons that a service's pages share.

import { path } from "./api.js";
import { answerOf } from "./decisions.js";
import { isActive, isMoving } from "./rollouts.js";
import { approve, pause, promote, resume, undo } from "./steering.js";
import { nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Feed } from "./live.js" */

/**
 * @param {import("./live.js").Live} live
 * @param {string} name
 */
export function followService(live, name) {
  /** @type {string | undefined} */
  let seen;
  const received = () => {
    if (seen && seen !== status.version) for (const feed of [why, revisions]) feed.refresh();
    seen = status.version;
  };
  /** @type {Feed<Schemas["ServiceStatus"]>} */
  const status = live.feed(path`services/${name}`, {
    pause: (it) => Math.max(isMoving(it.rollout) ? 400 : 1_500, 10 * it.tasks.length),
    received,
  });
  /** @type {Feed<Schemas["Why"]>} */
  const why = live.feed(path`why/${name}`, {
    pause: () => (status.data && isMoving(status.data.rollout) ? 1_000 : 10_000),
  });
  /** @type {Feed<Schemas["RevisionView"][]>} */
  const revisions = live.feed(path`revisions/${name}`, { pause: 30_000 });
  return { status, why, revisions };
}

/**
 * @param {Schemas["RolloutStatus"]} rollout
 * @returns {import("./parts.js").Notice[]}
 */
export const approvalNotices = ({ awaited_approval: reason }) =>
  reason == null ? [] : [{ tone: "warning", title: "The rollout awaits approval", reason }];

/**
 * Whether something that a service waits for only repeats `approvalNotices`.
 * @param {string} awaited
 */
export const isApproval = (awaited) => awaited.startsWith("`meshnode rollout approve ");

/** @param {Schemas["RolloutStatus"]} rollout */
export const approvers = ({ approvals }) => (approvals?.length ? `Approved by ${approvals.join(", ")}.` : nothing);

/**
 * @param {import("./main.js").Context["button"]} button
 * @param {Schemas["ServiceStatus"]} status
 * @param {Schemas["RevisionView"][]} [revisions]
 * @param {Schemas["Why"]} [why]
 */
export function rolloutButtons(button, status, revisions = [], why = undefined) {
  const { state, started_at, verdict, awaited_approval } = status.rollout;
  const isHalted = ["paused", "aborted", "rollback-failed"].includes(state);
  const paced = why?.decisions.findLast((it) => it.hook === "pace" && Date.parse(it.at) >= Date.parse(started_at));
  const answers = paced ? [paced, ...(paced.answers ?? [])] : [];
  // Resuming does not end a wait for approval.
  const isHeld =
    isMoving(status.rollout) && answers.some((it) => it.policy !== "approval" && answerOf(it).action === "hold");
  return [
    awaited_approval != null ? button(approve(status)) : nothing,
    isMoving(status.rollout) ? button(pause(status)) : nothing,
    isHalted || isHeld ? button(resume(status)) : nothing,
    isActive(status.rollout) && verdict === "waiting" ? button(promote(status)) : nothing,
    revisions.some((it) => it.undo_target && (!it.current || state === "aborted")) ? button(undo(status)) : nothing,
  ];
}
