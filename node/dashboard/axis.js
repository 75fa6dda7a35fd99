// The round times with which a chart's axis is labelled.

import { clock, day } from "./format.js";

const [SECOND, MINUTE, HOUR, DAY] = [1_000, 60_000, 3_600_000, 86_400_000];
const INTERVALS = [
  ...[5, 15, 30].map((it) => it * SECOND),
  ...[1, 2, 5, 15, 30].map((it) => it * MINUTE),
  ...[1, 3, 6, 12].map((it) => it * HOUR),
  ...[1, 7].map((it) => it * DAY),
];
const MOST_TICKS = 4.5;

/**
 * They are round in the browser's time zone, and midnight is labelled with its date.
 * @param {number} start
 * @param {number} end
 */
export function ticks(start, end) {
  const interval = INTERVALS.find((it) => (end - start) / it <= MOST_TICKS) ?? 7 * DAY;
  /** @param {number} time */
  const offset = (time) => new Date(time).getTimezoneOffset() * MINUTE;
  const all = [];
  for (let local = Math.ceil((start - offset(start)) / interval) * interval; ; local += interval) {
    const at = local + offset(local + offset(local));
    if (at > end) return all;
    all.push({ at, label: local % DAY === 0 ? day(new Date(at)) : clock(new Date(at), interval < MINUTE) });
  }
}
