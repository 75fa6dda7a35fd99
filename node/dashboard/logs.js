// A service's output, followed and filtered.

import { parameter, setParameter } from "./address.js";
import { path, request } from "./api.js";
import { moment } from "./format.js";
import { inView } from "./live.js";
import { section } from "./parts.js";
import { html } from "./vendor/lit-html.js";

/** @typedef {import("./api.js").Schemas["LogLine"]} Line */

const TAIL = 100;
const LINES_KEPT = 2_000;
const LINES_SHOWN = 400;
const LINE_LENGTH = 2_000;
/** How long the filter must stay the same before the nodes search for it. */
const TYPING_PAUSE = 250;
// biome-ignore lint/suspicious/noControlCharactersInRegex: a colour code begins with one.
const COLOUR_CODE = /\x1b\[[0-9;:]*m/g;

/**
 * The line without its colours. Of a long one, the part around what the filter has found.
 * @param {Line} line
 * @param {string} filter
 */
function shortened(line, filter) {
  const text = line.text.replace(COLOUR_CODE, "");
  const found = text.toLowerCase().indexOf(filter.toLowerCase());
  const start = found + filter.length > LINE_LENGTH ? Math.max(0, found - LINE_LENGTH / 2) : 0;
  return { ...line, text: (start > 0 ? "…" : "") + text.slice(start, start + LINE_LENGTH) };
}

/**
 * @param {import("./live.js").Live} live
 * @param {string} service
 */
export function logs(live, service) {
  /** @type {Line[]} */
  let lines = [];
  /** @type {Line[] | undefined} The lines to show while Follow is off. */
  let held;
  let filter = parameter("logs");
  /** Aborted when the filter changes. */
  let search = new AbortController();

  const read = async () => {
    // A browser has only a few connections for all the tabs of one address.
    const hidden = new AbortController();
    const signal = AbortSignal.any([live.signal, hidden.signal, search.signal]);
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal });
    try {
      const response = await request(path`v1/logs/${service}?follow=true&tail=${TAIL}&grep=${filter}`, { signal });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      lines = [];
      live.redraw();
      for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) {
        const texts = (rest + piece.value).split("\n");
        rest = texts.pop() ?? "";
        const added = texts.slice(-LINES_KEPT).map((it) => /** @type {Line} */ (JSON.parse(it)));
        lines = [...lines, ...added.map((it) => shortened(it, filter))].slice(-LINES_KEPT);
        if (!held) live.redraw();
      }
    } finally {
      hidden.abort();
    }
  };
  (async () => {
    for (await inView(); !live.signal.aborted; await inView()) {
      // The page's other requests say what is wrong.
      search = new AbortController();
      await read().catch(() => {});
      await new Promise((resolve) => setTimeout(resolve, search.signal.aborted ? TYPING_PAUSE : 2_000));
    }
  })();

  /** @param {{target: HTMLInputElement}} event */
  const setFilter = ({ target }) => {
    filter = target.value;
    setParameter("logs", filter);
    // What is held was found with another filter, so a search follows the log again.
    held = undefined;
    search.abort();
  };
  /** @param {{target: HTMLInputElement}} event */
  const setFollowing = ({ target }) => {
    held = target.checked ? undefined : lines;
    live.redraw();
  };
  /** @param {Line} line */
  const source = (line) => `${line.service}.${line.slot} ${line.node}`;
  return () => {
    const shown = (held ?? lines).slice(-LINES_SHOWN);
    const rows = shown.map((it) => html`<div><span>${moment(it.at)} ${source(it)}</span> ${it.text}</div>`);
    const nothingYet = filter ? "No lines match the filter." : "No logs yet.";
    return section(
      "Logs",
      html`<div class="card log" tabindex="0" role="group" aria-label="Output"><div>${rows.length > 0 ? rows : nothingYet}</div></div>`,
      html`<div class="controls">
        <input type="search" maxlength="250" placeholder="Filter" aria-label="Filter the logs" value=${filter} @input=${setFilter}>
        <label><input type="checkbox" .checked=${!held} @change=${setFollowing}> Follow</label>
      </div>`,
    );
  };
}
