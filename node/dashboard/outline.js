// JSON as an outline: plain values in a list, and the larger parts folded.

import { facts } from "./parts.js";
import { html, render } from "./vendor/lit-html.js";

/** The length, as JSON, up to which a part is shown at once. */
const UNFOLDED = 500;
/** The parts of a question's context that are JSON inside a string. */
const ENCODED = ["extra", "settings"];

/** @param {unknown} it */
const isNested = (it) => typeof it === "object" && it !== null && Object.keys(it).length > 0;

/**
 * A folded part is drawn when it is opened, because a judge's evidence has thousands of values.
 * @param {[string, unknown]} entry
 */
function part([key, value]) {
  const { route } = /** @type {{route?: unknown}} */ (value);
  const summary = html`<summary>${key}${typeof route === "string" ? html` <code>${route}</code>` : ""}</summary>`;
  if (!Array.isArray(value) && key !== "extra" && JSON.stringify(value).length < UNFOLDED)
    return html`<details open>${summary}${outline(value)}</details>`;
  /** @param {{currentTarget: HTMLElement}} event */
  const fill = ({ currentTarget }) =>
    render(outline(value), /** @type {HTMLElement} */ (currentTarget.lastElementChild));
  return html`<details @toggle=${fill}>${summary}<div></div></details>`;
}

/**
 * @param {unknown} value
 * @returns {unknown}
 */
function outline(value) {
  const entries = Object.entries(value ?? {});
  const plain = entries.filter(([, it]) => !isNested(it));
  return html`${facts(plain.map(([key, it]) => [key, html`<code>${typeof it === "string" && it ? it : JSON.stringify(it)}</code>`]))}
    ${entries.filter(([, it]) => isNested(it)).map(part)}`;
}

/** @param {unknown} question */
export function questionOutline(question) {
  const copy = /** @type {{context?: Record<string, unknown>} | null} */ (structuredClone(question));
  const context = copy?.context ?? {};
  for (const key of ENCODED) {
    try {
      context[key] = JSON.parse(String(context[key]));
    } catch {
      // It is shown as it was recorded.
    }
  }
  return outline(copy);
}
