// The mesh's verdict on a service or a node. The dashboard shows it, and has no rules of its own.

import { ago, prose, state } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Notice, Tone } from "./parts.js" */
/** @typedef {Schemas["Health"]} Health */
/** @typedef {{health?: Health | null}} Subject */

/** @type {Record<Health["state"], Tone>} Worst first. */
const TONES = { down: "bad", degraded: "warning", unknown: "warning", starting: "busy", ok: "good" };

/**
 * A node of an earlier version gives no verdict.
 * @type {(subject: Subject) => Health}
 */
export const healthOf = ({ health }) => health ?? { state: "unknown", problems: [] };

/** @param {Subject} subject */
export const isWell = (subject) => ["ok", "starting"].includes(healthOf(subject).state);

/** @param {Subject} subject */
export const hasProblem = (subject) => healthOf(subject).problems.length > 0;

/** @param {Subject} subject */
const rank = (subject) => Object.keys(TONES).indexOf(healthOf(subject).state);

/** @type {(a: Subject, b: Subject) => number} */
export const worstFirst = (a, b) => rank(a) - rank(b);

/** @param {Subject} subject */
const toneOf = (subject) => TONES[healthOf(subject).state] ?? "warning";

/** @param {Subject} subject */
export const healthBadge = (subject) => state(healthOf(subject).state, toneOf(subject));

/**
 * Nothing if it is well.
 * @param {unknown} name
 * @param {Subject} subject
 * @returns {Notice[]}
 */
export function healthNotices(name, subject) {
  if (isWell(subject)) return [];
  const { state, problems } = healthOf(subject);
  const unknown = subject.health
    ? "A node that would know has not answered."
    : "No verdict was given. A node may be out of reach, or run an earlier version.";
  const lines = problems.map(
    ({ message, since }) =>
      html`<span class="problem">${prose(message)}${since ? html` <small>Began ${ago(since)}</small>` : nothing}</span>`,
  );
  return [
    {
      tone: toneOf(subject),
      title: state === "unknown" ? html`${name} has unknown health` : html`${name} is ${state}`,
      reason: lines.length > 0 ? lines : unknown,
    },
  ];
}
