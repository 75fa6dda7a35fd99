// What a judge was shown: the old revision beside the new one, in total and on each route that differs.

import { count, millis, percent, size, sum } from "./format.js";
import { table } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @typedef {Schemas["Figures"]} Figures */

/** @param {{requests: number, errors: number}} figures */
export const errorRate = ({ requests, errors }) => (requests > 0 ? errors / requests : undefined);

/** @param {Figures} figures */
function answers({ outcomes, requests }) {
  // A total from before the rollout may lack most of its outcomes.
  if ((sum(Object.values(outcomes), (it) => it) ?? 0) < requests / 2) return "–";
  const commonestFirst = Object.entries(outcomes).sort(([, a], [, b]) => b - a);
  return commonestFirst.map(([word, number]) => `${word}: ${number.toLocaleString()}`).join(", ") || "–";
}

/** @type {[string, (figures: Figures) => string][]} */
const COLUMNS = [
  ["Requests", (it) => it.requests.toLocaleString()],
  [
    "Errors",
    (it) => (it.errors > 0 ? `${it.errors.toLocaleString()} (${percent(errorRate(it))})` : it.requests ? "0" : "–"),
  ],
  ["Answers", answers],
  ["Median", (it) => millis(it.median_ms)],
  ["p90", (it) => millis(it.p90_ms)],
  ["Mean size", (it) => size(it.mean_bytes)],
];

/** @param {Schemas["Comparison"]} comparison */
export function evidence({ revision, stable_revision, visitors, replayed, routes }) {
  /** @type {(name: unknown, sides: Schemas["RouteComparison"]) => unknown[][]} */
  const pair = (name, sides) => [
    [
      name,
      `Old: revision ${stable_revision ?? "–"}${sides.stable_is_earlier ? ", earlier" : ""}`,
      ...COLUMNS.map(([, cell]) => cell(sides.stable)),
    ],
    [
      html`<span class="unseen">${name}</span>`,
      `New: revision ${revision}`,
      ...COLUMNS.map(([, cell]) => cell(sides.new)),
    ],
  ];
  /** @param {Schemas["RouteComparison"]} it */
  const routeName = (it) =>
    html`${it.route === "*" ? "Other routes" : html`<code>${it.route}</code>`} ${it.replayed ? html`<span class="tag">replayed</span>` : nothing}`;
  const rows = [
    ...pair(html`<b>All visitors</b>`, visitors),
    ...(replayed ? pair(html`<b>All replayed</b>`, replayed) : []),
    ...routes.flatMap((it) => pair(routeName(it), it)),
  ];
  const notes = [
    routes.length > 0
      ? `Showing ${count(routes.length, "route")} on which the revisions differ.`
      : "No route differs notably.",
    visitors.new.requests === 0 && `No visitor's request to revision ${revision} was counted.`,
    [visitors, ...routes].some((it) => it.stable_is_earlier) &&
      "Figures marked “earlier” are from before the rollout, because the old revision has answered no such request since.",
  ];
  return html`<div class="evidence">${table(["Route", "Revision", ...COLUMNS.map(([name]) => name)], rows)}</div>
    <p class="muted">${notes.filter(Boolean).join(" ")}</p>`;
}
