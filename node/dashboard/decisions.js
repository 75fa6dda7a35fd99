// What policies decided, in a line each.

import { figure, percent } from "./format.js";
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
 * @param {string} service
 * @param {Decision[]} decisions
 * @returns {Entry[]}
 */
export function entries(service, decisions) {
  return identify(decisions).map(({ id, decision }) => {
    const answer = answerOf(decision);
    const marks = [
      decision.error && "policy failed",
      decision.overruled && "overruled",
      decision.shadow?.disagrees && "shadow disagrees",
    ];
    const content = html`<a href=${to("decisions", ...service.split("/"), id)}>${decision.hook}: ${inWords(answer)}</a>
      <small>by ${decision.policy}</small> ${marks.filter(Boolean).map((it) => html`<span class="tag">${it}</span>`)}
      ${answer.reason ? html`<p>${prose(answer.reason)}</p>` : nothing}`;
    return { at: decision.at, tone: toneOf(answer.action), content };
  });
}

/** @param {Entry[]} all Oldest first. It shows the newest first. */
export function timeline(all) {
  const items = all
    .toReversed()
    .map((it) => html`<li>${timeOfDay(it.at)}${icon(it.tone)}<div>${it.content}</div></li>`);
  return html`<ol class="card timeline">${items}</ol>`;
}
