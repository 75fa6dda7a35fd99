// The frame around every page, and the routing from URLs to pages.

import { routeNames } from "./address.js";
import { request } from "./api.js";
import { confirm } from "./dialog.js";
import { destination, moment } from "./format.js";
import { Live } from "./live.js";
import { decisionPage } from "./pages/decision.js";
import { nodePage, nodesPage } from "./pages/nodes.js";
import { overviewPage } from "./pages/overview.js";
import { rolloutPage } from "./pages/rollout.js";
import { servicePage } from "./pages/service.js";
import { volumesPage } from "./pages/volumes.js";
import { empty, heading, notices, state } from "./parts.js";
import { html, nothing, render } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Feed } from "./live.js" */

/**
 * What a page is given. It returns the function that draws it.
 * @typedef {object} Context
 * @property {Live} live Ends with the page.
 * @property {Feed<Schemas["NodeView"][]>} nodes
 * @property {(action: import("./dialog.js").Action, role?: Schemas["AccessRole"], label?: string) => unknown} button
 */

const ROLES = ["read", "deploy", "admin"];
/** So that a flood of output cannot keep the page busy. */
const DRAW_INTERVAL = 50;

let isDrawDue = false;
function redraw() {
  if (isDrawDue) return;
  isDrawDue = true;
  setTimeout(() => {
    isDrawDue = false;
    draw();
  }, DRAW_INTERVAL);
}

// Load these before any feed starts, because a feed's response draws the page.
destination.push(...(await (await request("flags", {})).json()));
const frame = new Live(redraw);
/** @type {Feed<Schemas["NodeView"][]>} */
const nodes = frame.feed("nodes", { pause: 2_000 });
/** @type {Feed<Schemas["CallerView"]>} */
const caller = frame.feed("caller", { pause: 600_000 });

/** @type {Context["button"]} */
function button(action, role = "deploy", label = action.verb) {
  const held = caller.data?.role;
  const isDenied = held != null && ROLES.indexOf(held) < ROLES.indexOf(role);
  const denial = `Permission denied: this needs the ${role} role, and your credential has ${held}`;
  const refresh = () => [frame, page.live].map((it) => it.refresh());
  return html`<button ?disabled=${isDenied} title=${isDenied ? denial : nothing} @click=${() => confirm(action, refresh)}>${label}</button>`;
}

function open() {
  const [kind = "", ...names] = routeNames();
  const live = new Live(redraw);
  const [context, service] = [{ live, nodes, button }, names.slice(0, 2).join("/")];
  /** @type {Record<string, () => () => unknown>} */
  const pages = {
    "/0": () => overviewPage(context),
    "nodes/0": () => nodesPage(context),
    "nodes/1": () => nodePage(context, names[0]),
    "volumes/0": () => volumesPage(context),
    "services/2": () => servicePage(context, service),
    "rollouts/2": () => rolloutPage(context, service),
    "rollouts/3": () => rolloutPage(context, service, names[2]),
    "decisions/3": () => decisionPage(context, service, names[2]),
  };
  const unknown = () => html`${heading([], "Page not found")}${empty(html`Start from the <a href="#/">overview</a>.`)}`;
  // An element of its own, so that no field keeps what was typed on another page.
  return { kind, live, view: pages[`${kind}/${names.length}`]?.() ?? unknown, element: document.createElement("main") };
}

/** @returns {{word: string, tone: import("./parts.js").Tone, notice?: import("./parts.js").Notice}} */
function freshness() {
  // Ignore long polls, which keep an old error until the next change.
  const feeds = [...frame.feeds, ...page.live.feeds].filter((it) => !it.waits);
  // Any role may list the nodes, so a refusal there means that the credential is gone.
  const failed = nodes.error ? nodes : feeds.find((it) => it.error?.kind === "unreachable");
  if (failed) {
    const shown = nodes.at ? ` What you see is from ${moment(Math.min(nodes.at, failed.at ?? nodes.at))}.` : "";
    return {
      word: "disconnected",
      tone: "bad",
      notice: {
        tone: "bad",
        title: "Disconnected from the mesh",
        reason: `Retrying, because ${failed.error?.message}.${shown}`,
      },
    };
  }
  if (feeds.some((it) => it.stale)) {
    const reason = "A quorum or a supervisor is not responding, so this is one node's last known state.";
    return { word: "stale", tone: "warning", notice: { tone: "warning", title: "This may be out of date", reason } };
  }
  return nodes.data ? { word: "live", tone: "good" } : { word: "connecting", tone: "busy" };
}

function draw() {
  const { word, tone, notice } = freshness();
  /** @type {(kind: string, name: string) => unknown} */
  const tab = (kind, name) =>
    html`<a href="#/${kind}" aria-current=${page.kind === kind ? "page" : nothing}>${name}</a>`;
  render(page.view(), page.element);
  const content = html`<header class="top"><div>
      <span class="brand"><img src="icon.svg" alt="" width="22" height="22">meshnode</span>
      <nav aria-label="Pages">${tab("", "Overview")}${tab("nodes", "Nodes")}${tab("volumes", "Volumes")}</nav>
      <span class="caller">${[destination[0] !== "--socket" && destination[1], caller.data?.actor, caller.data?.role].filter(Boolean).join(" · ")}</span>
      ${state(word, tone)}
    </div></header>
    <div class="freshness" role="status">${notices(notice ? [notice] : [])}</div>
    ${page.element}`;
  render(content, document.body);
  document.title = `${page.element.querySelector("h1")?.textContent} · meshnode`;
}

let page = open();
draw();
addEventListener("hashchange", () => {
  page.live.close();
  document.querySelector("dialog")?.close();
  page = open();
  draw();
  scrollTo(0, 0);
  page.element.tabIndex = -1;
  page.element.focus({ preventScroll: true });
});
