// A service's output, followed and filtered.

import { path, request } from "./api.js";
import { clock } from "./format.js";
import { inView } from "./live.js";
import { section } from "./parts.js";
import { html } from "./vendor/lit-html.js";

/** @typedef {import("./api.js").Schemas["LogLine"]} Line */

const TAIL = 100;
const LINES_KEPT = 2_000;
const LINES_SHOWN = 400;
const LINE_LENGTH = 2_000;

/**
 * @param {import("./live.js").Live} live
 * @param {string} service
 */
export function logs(live, service) {
  /** @type {Line[]} */
  let lines = [];
  /** @type {Line[] | undefined} The lines to show while Follow is off. */
  let held;
  let filter = "";

  const read = async () => {
    // A browser has only a few connections for all the tabs of one address.
    const hidden = new AbortController();
    const signal = AbortSignal.any([live.signal, hidden.signal]);
    document.addEventListener("visibilitychange", () => hidden.abort(), { signal });
    try {
      const response = await request(path`v1/logs/${service}?follow=true&tail=${TAIL}`, { signal });
      const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
      let rest = "";
      lines = [];
      for (let piece = await reader?.read(); piece?.value; piece = await reader?.read()) {
        const texts = (rest + piece.value).split("\n");
        rest = texts.pop() ?? "";
        const added = texts.slice(-LINES_KEPT).map((it) => /** @type {Line} */ (JSON.parse(it)));
        lines = [...lines, ...added.map((it) => ({ ...it, text: it.text.slice(0, LINE_LENGTH) }))].slice(-LINES_KEPT);
        if (!held) live.redraw();
      }
    } finally {
      hidden.abort();
    }
  };
  (async () => {
    for (await inView(); !live.signal.aborted; await inView()) {
      // The page's other requests say what is wrong.
      await read().catch(() => {});
      await new Promise((resolve) => setTimeout(resolve, 2_000));
    }
  })();

  /** @param {{target: HTMLInputElement}} event */
  const setFilter = ({ target }) => {
    filter = target.value.toLowerCase();
    live.redraw();
  };
  /** @param {{target: HTMLInputElement}} event */
  const setFollowing = ({ target }) => {
    held = target.checked ? undefined : lines;
    live.redraw();
  };
  /** @param {Line} line */
  const source = (line) => `${line.service}.${line.slot} ${line.node}`;
  return () => {
    const shown = (held ?? lines)
      .filter((it) => `${source(it)} ${it.text}`.toLowerCase().includes(filter))
      .slice(-LINES_SHOWN);
    const rows = shown.map((it) => html`<div><span>${clock(it.at)} ${source(it)}</span> ${it.text}</div>`);
    const nothingYet = filter ? "No lines match the filter." : "No logs yet.";
    return section(
      "Logs",
      html`<div class="card log" tabindex="0" role="group" aria-label="Output"><div>${rows.length > 0 ? rows : nothingYet}</div></div>`,
      html`<div class="controls">
        <input type="search" placeholder="Filter" aria-label="Filter the logs" @input=${setFilter}>
        <label><input type="checkbox" checked @change=${setFollowing}> Follow</label>
      </div>`,
    );
  };
}
