// Charts of what the mesh has recorded, over a range that is chosen in the address.

import { parameter, setParameter } from "./address.js";
import { chart } from "./chart.js";
import { Live } from "./live.js";
import { numbered } from "./marks.js";
import { empty, notices, section } from "./parts.js";
import { html, nothing } from "./vendor/lit-html.js";

/** @import { Series } from "./chart.js" */
/** @typedef {{at: string, marks: import("./marks.js").Mark[]}} Step */
/** @typedef {number | null | undefined} Figure */

/**
 * One chart of the steps.
 * @template T
 * @typedef {object} Measure
 * @property {string} title
 * @property {Record<string, (step: T) => Figure>} series
 * @property {(value: Figure) => string} format
 * @property {(step: T) => Figure} [capacity]
 * @property {boolean} [isCount]
 */

const [MINUTE, HOUR] = [60_000, 3_600_000];
const RANGES = [
  { key: "live", name: "Live", span: 0, step: 0 },
  { key: "1h", name: "1 hour", span: HOUR, step: MINUTE },
  { key: "12h", name: "12 hours", span: 12 * HOUR, step: MINUTE },
  { key: "2d", name: "2 days", span: 48 * HOUR, step: MINUTE },
  { key: "30d", name: "30 days", span: 720 * HOUR, step: HOUR },
];

/** @type {import("./parts.js").Notice} */
const PARTIAL = {
  tone: "warning",
  title: "This history is incomplete",
  reason: "A node did not answer, so its share of the figures is missing.",
};

/**
 * Returns the function that draws one range.
 * @template {Step} T
 * @param {Live} live
 * @param {string} route
 * @param {(typeof RANGES)[number]} range
 * @param {Measure<T>[]} measures
 */
function followRange(live, route, { span, step }, measures) {
  /** @type {{end: number, marks: ReturnType<typeof numbered>, charts: {series: Series[], capacity?: number}[]} | undefined} */
  let shown;
  /** @type {number | undefined} */
  let cursor;
  /** @param {number} [time] */
  const point = (time) => {
    cursor = time;
    live.redraw();
  };
  /** @param {T[]} steps */
  const received = (steps) => {
    const times = steps.map((it) => Date.parse(it.at));
    const charts = measures.map(({ series, capacity }) => ({
      series: Object.entries(series).map(
        ([name, value]) => /** @type {Series} */ ({ name, points: steps.map((it, at) => [times[at], value(it)]) }),
      ),
      capacity: capacity && steps.map(capacity).findLast((it) => it != null),
    }));
    shown = {
      end: Date.now(),
      charts,
      marks: numbered(
        steps.flatMap((it) => it.marks),
        span,
      ),
    };
  };
  const address = () => `${route}&since=${Date.now() - span}&step=${step === HOUR ? "hour" : "minute"}`;
  const feed = live.feed(address, { pause: MINUTE, isNeverHurried: true, received });

  return () => {
    const failure = feed.error && `The history could not be read: ${feed.error.message}.`;
    if (!shown) return empty(failure ?? "Loading…");
    const { end, charts, marks } = shown;
    const frame = { start: end - span, end, step, marks: marks.lines, cursor, point };
    return html`${notices(failure ? [{ tone: "warning", title: "This may be out of date", reason: failure }] : feed.stale ? [PARTIAL] : [])}
      <div class="charts">${measures.map(({ title, format, isCount }, at) => chart(title, charts[at].series, format, { frame, isCount, capacity: charts[at].capacity }))}</div>
      ${feed.data?.length ? marks.list : html`<p class="muted">Nothing was recorded in this range. A minute is shown once it has ended.</p>`}`;
  };
}

/**
 * Returns the function that draws the section. It offers the range "Live" if it is given charts for that.
 * @template {Step} T
 * @param {Live} page
 * @param {{route: string, measures: Measure<T>[], usual: string, liveCharts?: () => unknown}} source
 */
export function followHistory(page, { route, measures, usual, liveCharts }) {
  const offered = RANGES.filter((it) => it.span > 0 || liveCharts);
  /** @type {{key: string, live: Live, view: () => unknown} | undefined} */
  let open;
  page.signal.addEventListener("abort", () => open?.live.close());

  /** @param {string} key */
  const choose = (key) => {
    setParameter("range", key === usual ? "" : key);
    page.redraw();
  };
  return () => {
    const range =
      offered.find((it) => it.key === parameter("range")) ?? offered.find((it) => it.key === usual) ?? offered[0];
    if (open?.key !== range.key) {
      open?.live.close();
      // Apart from the page's feeds, which an action refreshes, and which say whether the page is current.
      const live = new Live(page.redraw);
      open = {
        key: range.key,
        live,
        view: range.span > 0 ? followRange(live, route, range, measures) : (liveCharts ?? (() => nothing)),
      };
    }
    const buttons = offered.map(
      (it) => html`<button aria-pressed=${it === range} @click=${() => choose(it.key)}>${it.name}</button>`,
    );
    return section("Charts", open.view(), html`<div class="ranges" role="group" aria-label="Range">${buttons}</div>`);
  };
}
