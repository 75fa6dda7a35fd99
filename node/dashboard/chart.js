// A line chart over time.

import { ticks } from "./axis.js";
import { moment } from "./format.js";
import { html, nothing, svg } from "./vendor/lit-html.js";

const WIDTH = 1_000;
const HEIGHT = 60;
const SHORTEST_SPAN = 15_000;
/** Samples further apart than this are not joined by a line. */
const GAP = 15_000;
/** In percent of the width. A label nearer to an edge would be cut off. */
const LABEL_MARGIN = 6;

/** @typedef {[number, number | null | undefined]} Point A time and a value. */

/**
 * @typedef {object} Series
 * @property {string} name
 * @property {Point[]} points
 * @property {Point[]} [dots] Values from another source, which are not joined.
 */

/**
 * What the charts of a recorded period share. Without it, a chart ends at its latest sample.
 * @typedef {object} Frame
 * @property {number} start
 * @property {number} end
 * @property {number} step How long each point lasts.
 * @property {{at: number, tone: string, label: string}[]} marks
 * @property {number} [cursor] The time that is pointed at.
 * @property {(time?: number) => void} point
 */

/** @type {WeakMap<Point[], string>} A recorded series has thousands of points, and the page is drawn often. */
const recordedLines = new WeakMap();

/** @param {Point[]} points */
function spanOf(points) {
  const end = points.length > 0 ? Math.max(...points.map(([time]) => time)) : Date.now();
  return { start: Math.min(end - SHORTEST_SPAN, ...points.map(([time]) => time)), end, step: 0 };
}

/**
 * The value at the cursor, or else the latest, unless that is too old to stand for the present.
 * @param {Point[]} points
 * @param {Frame} [frame]
 */
function reading(points, frame) {
  if (!frame) return points.at(-1)?.[1];
  const { cursor, step, end } = frame;
  if (cursor != null) return points.find(([time]) => time <= cursor && cursor < time + step)?.[1];
  return points.findLast(([time, value]) => value != null && end - time < 2.5 * step)?.[1];
}

/**
 * The first series is solid, and the second dashed. An unknown value leaves a gap.
 * @param {string} title
 * @param {Series[]} series
 * @param {(value: number | null | undefined) => string} format
 * @param {{frame?: Frame, capacity?: number, isCount?: boolean}} options A count is summed up over the chart.
 */
export function chart(title, series, format, { frame, capacity, isCount } = {}) {
  const points = series.flatMap((it) => [...it.points, ...(it.dots ?? [])]);
  const { start, end, step } = frame ?? spanOf(points);
  const known = points.flatMap(([, value]) => value ?? []);
  const peak = known.length > 0 ? Math.max(...known) : undefined;
  const top = Math.max(peak ?? 0, capacity ?? 0) || 1;

  /** @param {number} time */
  const across = (time) => Math.min(1, Math.max(0, (time - start) / (end - start)));
  /** @type {(time: number, value: number) => string} */
  const place = (time, value) =>
    `${(WIDTH * across(time)).toFixed(1)} ${(HEIGHT - 2 - (HEIGHT - 8) * (value / top)).toFixed(1)}H${(WIDTH * across(time + step)).toFixed(1)}`;
  /** @param {Series} it */
  const line = ({ points }) => {
    /** @type {(point: Point, at: number) => string} */
    const stroke = ([time, value], at) => {
      if (value == null) return "";
      const [before, was] = points[at - 1] ?? [];
      return `${was != null && time - (before ?? 0) <= (step || GAP) ? "L" : "M"}${place(time, value)}`;
    };
    const drawn = recordedLines.get(points) ?? points.map(stroke).join("");
    if (frame) recordedLines.set(points, drawn);
    return drawn;
  };
  /** @param {Series} it */
  const dots = (it) => (it.dots ?? []).map(([time, value]) => (value == null ? "" : `M${place(time, value)}`)).join("");
  /** @param {number} time */
  const x = (time) => `${(100 * across(time)).toFixed(2)}%`;
  /** @type {(time: number, style: string) => unknown} */
  const rule = (time, style) => svg`<line class=${style} x1=${x(time)} x2=${x(time)} y1="12" y2=${12 + HEIGHT}/>`;
  const labels = ticks(start, end).filter((it) => Math.abs(100 * across(it.at) - 50) < 50 - LABEL_MARGIN);

  const isTotal = isCount && frame?.cursor == null;
  /** @type {(it: Series, at: number) => unknown} */
  const latest = (it, at) => html`<div class="series-${at}">
    <b>${format(isTotal && peak != null ? known.reduce((a, b) => a + b) : reading(it.points, frame))}</b>${series.length > 1 ? html`<small><i></i>${it.name}</small>` : nothing}
  </div>`;
  /** @param {PointerEvent & {currentTarget: Element}} event */
  const follow = ({ clientX, currentTarget }) => {
    const { left, width } = currentTarget.getBoundingClientRect();
    frame?.point(start + ((end - start) * (clientX - left)) / width);
  };
  const when =
    frame?.cursor != null
      ? `at ${moment(frame.cursor - (frame.cursor % step), false)}`
      : isCount
        ? "in this range"
        : "latest";
  return html`<figure class="card chart">
    <figcaption>${title}<small>${when}</small></figcaption>
    <div class="latest">${series.map(latest)}</div>
    <svg class="plot" aria-hidden="true" @pointermove=${follow} @pointerdown=${follow} @mouseleave=${() => frame?.point()}>
      ${labels.map((it) => svg`${rule(it.at, "tick")}<text x=${x(it.at)} y=${HEIGHT + 26}>${it.label}</text>`)}
      <line class="tick" x2="100%" y1=${12 + HEIGHT} y2=${12 + HEIGHT}/>
      ${frame?.marks.map((it) => svg`${rule(it.at, `mark ${it.tone}`)}<text class="mark ${it.tone}" x=${x(it.at)} y="9">${it.label}</text>`)}
      <svg y="12" height=${HEIGHT} viewBox="0 0 ${WIDTH} ${HEIGHT}" preserveAspectRatio="none">
        ${series.map((it, at) => svg`<path class="series-${at}" d=${line(it)}/><path class="series-${at} dots" d=${dots(it)}/>`)}
      </svg>
      ${frame?.cursor != null ? rule(frame.cursor, "cursor") : nothing}
    </svg>
    <footer><span>${peak == null ? "no data" : `peak ${format(peak)}`}</span><span>${capacity ? `of ${format(capacity)}` : series.some(dots) ? "Dots are what the judge counted" : ""}</span></footer>
  </figure>`;
}
