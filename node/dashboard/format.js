// Formatting numbers, times and names. An unknown value is a dash, never zero.

/** @typedef {number | null | undefined} Figure */

const FIGURES = new Intl.NumberFormat(undefined, { maximumSignificantDigits: 3 });
const RELATIVE = new Intl.RelativeTimeFormat("en", { style: "short" });

/**
 * @param {Figure} value
 * @param {string} [unit]
 */
export function figure(value, unit = "") {
  return value == null || Number.isNaN(value) ? "–" : FIGURES.format(Math.round(value * 100) / 100) + unit;
}

/** @param {Figure} ratio */
export const percent = (ratio) => figure(ratio == null ? ratio : ratio * 100, "%");
/** @param {Figure} value */
export const rate = (value) => figure(value, "/s");
/** @param {Figure} value */
export const millis = (value) => figure(value, " ms");

/** @param {Figure} value */
export function bytes(value) {
  if (value == null) return "–";
  return value < 1000 * 2 ** 20 ? figure(value / 2 ** 20, " MiB") : figure(value / 2 ** 30, " GiB");
}

/** @param {Figure} value In bytes, and often few. */
export function size(value) {
  if (value == null || value >= 1000 * 2 ** 10) return bytes(value);
  return value < 1000 ? figure(value, " B") : figure(value / 2 ** 10, " KiB");
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function count(number, noun) {
  return `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
}

const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const MINUTE = new Intl.DateTimeFormat(undefined, { timeStyle: "short", hourCycle: "h23" });
const DAY = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const DAY_AND_YEAR = new Intl.DateTimeFormat(undefined, { dateStyle: "medium" });
const HALF_A_YEAR = 182 * 86_400_000;

/** @param {Date} date */
export const day = (date) => (Math.abs(date.getTime() - Date.now()) < HALF_A_YEAR ? DAY : DAY_AND_YEAR).format(date);

/**
 * @param {Date} date
 * @param {boolean} hasSeconds
 */
export const clock = (date, hasSeconds) => (hasSeconds ? CLOCK : MINUTE).format(date);

/**
 * The time of day, after its date unless that is today.
 * @param {string | number} time
 */
export function moment(time, hasSeconds = true) {
  const date = new Date(time);
  return `${isToday(date) ? "" : `${day(date)}, `}${clock(date, hasSeconds)}`;
}

/** @param {Date} date */
export const isToday = (date) => date.toDateString() === new Date().toDateString();

/** @param {string} time */
export function relative(time) {
  const seconds = (Date.parse(time) - Date.now()) / 1000;
  /** @type {[Intl.RelativeTimeFormatUnit, number][]} */
  const units = [
    ["day", 86_400],
    ["hour", 3_600],
    ["minute", 60],
  ];
  const unit = units.find(([, size]) => Math.abs(seconds) >= size);
  if (unit) return RELATIVE.format(Math.trunc(seconds / unit[1]), unit[0]);
  return seconds > 5 ? "within a minute" : "just now";
}

/** @param {{project?: string | null, name?: string, service?: string | null}} subject */
export function fullName({ project, name, service }) {
  return `${project}/${name ?? service}`;
}

/** @type {string[]} The flags that point a command at this mesh. */
export const destination = [];

/**
 * A meshnode command line, quoted for a shell.
 * @param {(string | number)[]} words
 */
export function command(...words) {
  const quoted = [...words, ...destination]
    .map(String)
    .map((word) => (/^[\w./=:@-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`));
  return ["meshnode", ...quoted].join(" ");
}

/**
 * @template T
 * @param {T[]} items
 * @param {(item: T) => Figure} value
 */
export function sum(items, value) {
  const known = items.map(value).filter((it) => it != null);
  return known.length > 0 ? known.reduce((a, b) => a + b) : undefined;
}
