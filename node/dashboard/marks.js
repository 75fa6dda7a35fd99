// The events that are marked on the charts of a recorded period: numbered there, and listed below.

import { timeline } from "./decisions.js";
import { count } from "./format.js";
import { prose } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Tone } from "./parts.js" */
/** @typedef {import("./api.js").Schemas["MarkView"]} Mark */

/** @type {Record<Mark["kind"], Tone>} */
const TONES = {
  "node-lost": "warning",
  rollback: "bad",
  failover: "warning",
  problem: "warning",
  recovery: "good",
  deploy: "busy",
};
/** The messages of the other kinds say what they are. */
const NAMED = ["deploy", "rollback", "failover"];
/** Marks that are nearer than this part of the chart share a number, so that the numbers do not overlap. */
const NEAR = 1 / 20;
const LISTED = 200;

/**
 * @param {Mark[]} marks Oldest first.
 * @param {number} span
 */
export function numbered(marks, span) {
  /** @type {{at: number, marks: Mark[]}[]} */
  const groups = [];
  for (const mark of marks) {
    const [at, last] = [Date.parse(mark.at), groups.at(-1)];
    if (last && at - last.at < span * NEAR) last.marks.push(mark);
    else groups.push({ at, marks: [mark] });
  }
  // Each keeps its own line, unless there are too many to tell apart.
  const isCrowded = marks.length > LISTED;
  const lines = groups.flatMap((group, number) =>
    group.marks.slice(0, isCrowded ? 1 : undefined).map((it, at) => ({
      at: Date.parse(it.at),
      tone: TONES[it.kind] ?? "quiet",
      label: at === 0 ? String(number + 1) : "",
    })),
  );
  // A storm of marks in one group must not push those of another time off the list.
  const room = isCrowded ? Math.floor(LISTED / groups.length) : LISTED;
  const entries = groups.flatMap((group, number) =>
    group.marks.slice(0, room).map((it, at) => ({
      at: it.at,
      tone: TONES[it.kind] ?? "quiet",
      content: html`<span class="tag">${number + 1}</span> ${NAMED.includes(it.kind) ? html`<b>${it.kind}</b>` : nothing} ${prose(it.message)}
        ${at === room - 1 && group.marks.length > room ? html`<p>And ${count(group.marks.length - room, "later mark")} with this number.</p>` : nothing}`,
    })),
  );
  const list = html`<div class="marks" tabindex="0" role="group" aria-label="Marks">${timeline(entries)}</div>`;
  return { lines, list: entries.length > 0 ? list : nothing };
}
