// A line chart of the last few minutes.

import { html, nothing, svg } from "./vendor/lit-html.js";

const WIDTH = 300;
const HEIGHT = 60;
const SHORTEST_SPAN = 15_000;
/** Samples further apart than this are not joined by a line. */
const GAP = 15_000;

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {[number, number | undefined][]} points Each a time and a value.
 * @property {[number, number | undefined][]} [dots] Values from another source, which are not joined.
 */

/**
 * The first series is solid, and the second dashed.
 * @param {string} title
 * @param {Series[]} series
 * @param {(value: number | undefined) => string} format
 */
export function chart(title, series, format) {
  const points = series.flatMap((it) => [...it.points, ...(it.dots ?? [])]);
  const end = Math.max(0, ...points.map(([time]) => time));
  const span = Math.max(SHORTEST_SPAN, ...points.map(([time]) => end - time));
  const known = points.flatMap(([, value]) => value ?? []);
  const peak = known.length > 0 ? Math.max(...known) : undefined;

  /** @type {(time: number, value: number) => string} */
  const place = (time, value) =>
    `${(WIDTH * (1 - (end - time) / span)).toFixed(1)} ${(HEIGHT - 2 - (HEIGHT - 8) * (value / (peak || 1))).toFixed(1)}h0`;
  /** @param {Series} it */
  const line = (it) => {
    const steps = it.points.map(([time, value], at) => {
      if (value == null) return "";
      const [before, was] = it.points[at - 1] ?? [];
      return `${was != null && time - (before ?? 0) < GAP ? "L" : "M"}${place(time, value)}`;
    });
    return steps.join("");
  };
  /** @param {Series} it */
  const dots = (it) => (it.dots ?? []).map(([time, value]) => (value == null ? "" : `M${place(time, value)}`)).join("");
  /** @type {(it: Series, at: number) => unknown} */
  const latest = (it, at) => html`<div class="series-${at}">
    <b>${format(it.points.at(-1)?.[1])}</b>${series.length > 1 ? html`<small><i></i>${it.name}</small>` : nothing}
  </div>`;
  return html`<figure class="card chart ${series.length > 1 ? "double" : ""}">
    <figcaption>${title}</figcaption>
    <div class="latest">${series.map(latest)}</div>
    <svg viewBox="0 0 ${WIDTH} ${HEIGHT}" preserveAspectRatio="none" aria-hidden="true">
      ${series.map((it, at) => svg`<path class="series-${at}" d=${line(it)}/><path class="series-${at} dots" d=${dots(it)}/>`)}
    </svg>
    <footer><span>last ${span < 90_000 ? `${Math.round(span / 1_000)} s` : `${Math.round(span / 60_000)} min`}</span><span>${peak == null ? "no data" : `peak ${format(peak)}`}</span></footer>
    ${series.some(dots) ? html`<footer>Dots are what the judge counted</footer>` : nothing}
  </figure>`;
}
