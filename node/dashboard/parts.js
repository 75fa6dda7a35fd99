// The pieces that every page is made of. lit-html escapes every value.

import { isToday, moment, relative } from "./format.js";
import { html, nothing, svg } from "./vendor/lit-html.js";

/** @typedef {"good" | "busy" | "quiet" | "warning" | "bad"} Tone */

/** Each tone has a shape of its own, and so needs no colour. */
const SHAPES = {
  good: svg`<circle cx="8" cy="8" r="6.25"/><path d="m5.2 8.2 2 2 3.6-4.2"/>`,
  busy: svg`<path d="M14.25 8A6.25 6.25 0 1 1 8 1.75"/><path d="M8 4.8V8l2.2 1.4"/>`,
  quiet: svg`<circle cx="8" cy="8" r="6.25"/><path d="M5.2 8h5.6"/>`,
  warning: svg`<path d="M8 2 1.5 13.75h13zM8 6.5V9.5M8 11.6v.1"/>`,
  bad: svg`<rect x="2" y="2" width="12" height="12" rx="2"/><path d="m5.7 5.7 4.6 4.6m0-4.6-4.6 4.6"/>`,
};

/** The tone of each state and policy action. Any other is `quiet`. */
const TONES = Object.entries({
  good: "running completed succeeded bound pass passed promoted allow advance promote primary following",
  busy: "deploying updating pending preparing ready starting stopping removing binding unbinding wait waiting hold copying catching-up waking",
  warning: "paused pause rolling-back rolled-back cancelled restarting unknown warn retry",
  bad: "failed unhealthy lost aborted unstable rollback-failed rollback abort deny refuse",
});

/**
 * @param {string} word
 * @returns {Tone}
 */
export function toneOf(word) {
  return /** @type {Tone} */ (TONES.find(([, words]) => words.split(" ").includes(word))?.[0] ?? "quiet");
}

/** @param {Tone} tone */
export const icon = (tone) =>
  html`<svg class="icon ${tone}" viewBox="0 0 16 16" aria-hidden="true">${SHAPES[tone]}</svg>`;

/**
 * @param {string} word
 * @param {Tone} [tone]
 */
export const state = (word, tone = toneOf(word)) =>
  html`<span class="state ${tone}">${icon(tone)}${word.replaceAll("-", " ")}</span>`;

/** @param {string} word */
export const tag = (word) => html`<span class="tag">${word.replaceAll("-", " ")}</span>`;

/**
 * The mesh's messages have keys and commands between backticks.
 * @param {unknown} text
 */
export function prose(text) {
  return typeof text === "string"
    ? text.split(/`([^`\n]+)`/).map((part, at) => (at % 2 ? html`<code>${part}</code>` : part))
    : text;
}

/**
 * The URL of a page.
 * @param {(string | number)[]} parts
 */
export const to = (...parts) => `#/${parts.map(encodeURIComponent).join("/")}`;

/** @param {string} name As `PROJECT/NAME`. */
export const serviceLink = (name) => html`<a href=${to("services", ...name.split("/"))}>${name}</a>`;

/** @param {string | null | undefined} name */
export const nodeLink = (name) => (name ? html`<a href=${to("nodes", name)}>${name}</a>` : "–");

/** @param {string} at */
export const ago = (at) =>
  html`<time datetime=${at}><span>${relative(at)}</span> <span>(${moment(at, isToday(new Date(at)))})</span></time>`;

/** @param {string} at */
export const timeOfDay = (at) => html`<time datetime=${at}>${moment(at)}</time>`;

/**
 * @param {string} title
 * @param {unknown} content
 * @param {unknown} [aside]
 */
export const section = (title, content, aside = nothing) =>
  html`<section aria-label=${title}><header><h2>${title}</h2>${aside}</header>${content}</section>`;

/**
 * @param {unknown} text
 * @param {string} [command] A command that would fill the empty section.
 */
export const empty = (text, command) =>
  html`<div class="card empty"><p>${prose(text)}</p>${command && html`<code>${command}</code>`}</div>`;

/**
 * On a phone each cell shows its heading.
 * @param {string[]} headings
 * @param {unknown[][]} rows
 */
export function table(headings, rows) {
  /** @param {unknown[]} cells */
  const row = (cells) =>
    html`<tr>${cells.map((cell, at) => html`<td data-heading=${headings[at]}><div>${cell}</div></td>`)}</tr>`;
  return html`<div class="card flush"><table>
    <thead><tr>${headings.map((it) => html`<th scope="col">${it}</th>`)}</tr></thead>
    <tbody>${rows.map(row)}</tbody>
  </table></div>`;
}

/** @param {[string, unknown][]} entries Those without a value are left out. */
export const facts = (entries) =>
  html`<dl class="facts">${entries.filter(([, value]) => value != null && value !== "").map(([name, value]) => html`<div><dt>${name}</dt><dd>${value}</dd></div>`)}</dl>`;

/**
 * @typedef {object} Notice
 * @property {Tone} tone
 * @property {unknown} title
 * @property {unknown} [reason]
 * @property {unknown} [detail] Says what `output` is from.
 * @property {string} [output]
 */

/** @param {Notice[]} all */
export function notices(all) {
  /** @param {Notice} notice */
  const item = ({ tone, title, reason, detail, output }) => html`<li>${icon(tone)}<div>
    <strong>${prose(title)}</strong>${reason ? html`<p>${prose(reason)}</p>` : nothing}${detail ? html`<p class="detail">${detail}</p>` : nothing}${output ? html`<pre>${output}</pre>` : nothing}
  </div></li>`;
  return all.length > 0 ? html`<ul class="card flush notices">${all.map(item)}</ul>` : nothing;
}

/**
 * @param {unknown[]} above Links to the pages above this one.
 * @param {unknown} title
 * @param {unknown} [status]
 * @param {unknown} [actions]
 */
export const heading = (above, title, status = nothing, actions = nothing) => html`<div class="heading">
  <div>
    ${above.length > 0 ? html`<nav aria-label="Breadcrumb">${above.map((it) => html`<span>${it}</span>`)}</nav>` : nothing}
    <div class="title"><h1>${title}</h1>${status}</div>
  </div>
  <div class="actions">${actions}</div>
</div>`;

/**
 * Shown instead of a page whose data has not loaded.
 * @param {string} title
 * @param {import("./live.js").Feed<unknown>} feed
 */
export function waiting(title, { error }) {
  const overview = html`<a href="#/">Overview</a>`;
  return html`${heading([overview], title)}${empty(error ? html`${prose(error.message)}. Back to the ${overview}.` : "Loading…")}`;
}
