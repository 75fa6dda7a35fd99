// What policies decided, in a line each.

import { count, figure, percent } from "./format.js";
import { icon, prose, timeOfDay, to, toneOf } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @typedef {import("./api.js").Schemas["DecisionView"]} Decision */
/** @typedef {{action: string, reason: string, slots?: number, slot?: number, seconds?: number, share?: number, replicas?: number, node?: string, nodes?: string[]}} Answer */

/** @param {{answer?: unknown}} source */
export const answerOf = ({ answer }) => /** @type {Answer} */ (answer);

/** @param {Answer} answer */
export function inWords({ action, slots, slot, seconds, share, replicas, node, nodes }) {
  const details = [
    slots != null && (slots > 0 ? `by ${slots}` : "all"),
    slot != null && `slot ${slot}`,
    seconds != null && `for ${figure(seconds, " s")}`,
    share != null && `with ${percent(share)} of requests`,
    replicas != null && `to ${replicas}`,
    node && `on ${node}`,
    nodes && `on ${nodes.slice(0, 8).join(", ")}${nodes.length > 8 ? ", …" : ""}`,
  ];
  return [action, ...details].filter(Boolean).join(" ");
}

/**
 * Gives each decision an ID for its URL, which stays the same as other decisions come and go.
 * @param {Decision[]} decisions
 */
export function identify(decisions) {
  /** @type {Map<string, number>} */
  const seen = new Map();
  return decisions.map((decision) => {
    const stem = `${decision.hook}-${Date.parse(decision.at)}`;
    const number = (seen.get(stem) ?? 0) + 1;
    seen.set(stem, number);
    return { id: number > 1 ? `${stem}-${number}` : stem, decision };
  });
}

/**
 * @typedef {object} Entry
 * @property {string} at
 * @property {import("./parts.js").Tone} tone
 * @property {unknown} content
 */

/**
 * A shadow that failed or abstains, or a judge that still waits, has neither agreed nor disagreed.
 * @param {NonNullable<Decision["shadow"]>} shadow
 * @param {string} hook
 */
export function stanceOf(shadow, hook) {
  if (!shadow.answer) return "gave no answer";
  if (answerOf(shadow).action === "abstain") return "abstains";
  if (hook === "judge" && answerOf(shadow).action === "wait") return "has no verdict yet";
  return shadow.disagrees ? "disagrees" : "agrees";
}

/** @param {Decision[]} decisions */
function marks(decisions) {
  const all = decisions.flatMap(({ error, overruled, shadow, hook, answers = [] }) => [
    answers.length > 1 && `${answers.length} policies asked`,
    (error || answers.some((it) => it.error)) && "policy failed",
    overruled && "overruled",
    shadow && stanceOf(shadow, hook) !== "agrees" && `shadow ${stanceOf(shadow, hook)}`,
  ]);
  return [...new Set(all)].filter(Boolean).map((it) => html`<span class="tag">${it}</span> `);
}

/**
 * Oldest first. `cleanup` is asked about each old task and revision, so its decisions are folded into one entry.
 * @param {string} service
 * @param {Decision[]} decisions All of the service's, as their IDs depend on each other.
 * @param {(decision: Decision) => boolean} [isWanted]
 * @returns {Entry[]}
 */
export function entries(service, decisions, isWanted = () => true) {
  const wanted = identify(decisions).filter((it) => isWanted(it.decision));
  /** @param {(typeof wanted)[number]} identified */
  const line = ({ id, decision }) => {
    const answer = answerOf(decision);
    return html`<a href=${to("decisions", ...service.split("/"), id)}>${decision.hook}: ${inWords(answer)}</a>
      <small>by ${decision.policy}</small> ${marks([decision])}
      ${answer.reason ? html`<p>${prose(answer.reason)}</p>` : nothing}`;
  };
  const cleanups = wanted.filter((it) => it.decision.hook === "cleanup");
  const folded = html`<details>
    <summary>${count(cleanups.length, "cleanup decision")} ${marks(cleanups.map((it) => it.decision))}</summary>
    ${cleanups.toReversed().map((it) => html`<div>${line(it)}</div>`)}
  </details>`;
  return wanted.flatMap((it) => {
    const { hook, at } = it.decision;
    if (hook !== "cleanup") return { at, tone: toneOf(answerOf(it.decision).action), content: line(it) };
    return it === cleanups.at(-1) ? { at, tone: "quiet", content: folded } : [];
  });
}

/** @param {Entry[]} all Oldest first. It shows the newest first. */
export function timeline(all) {
  const items = all
    .toReversed()
    .map((it) => html`<li>${timeOfDay(it.at)}${icon(it.tone)}<div>${it.content}</div></li>`);
  return html`<ol class="card timeline">${items}</ol>`;
}
