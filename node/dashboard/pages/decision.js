// One decision: what was asked, what was answered, and what another policy would answer.

import { asApiError, path, post } from "../api.js";
import { answerOf, identify, inWords } from "../decisions.js";
import { command } from "../format.js";
import {
  ago,
  empty,
  facts,
  heading,
  icon,
  notices,
  prose,
  section,
  serviceLink,
  to,
  toneOf,
  waiting,
} from "../parts.js";
import { html, nothing } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Decision } from "../decisions.js" */
/** @import { Feed } from "../live.js" */
/** @typedef {{answer?: unknown, error?: string | null, output?: string}} Outcome */

/** The length, as JSON, up to which a part of a question is shown at once. */
const UNFOLDED = 500;

/**
 * @param {string} policy
 * @param {Outcome} outcome
 * @param {string} [remark]
 */
function answer(policy, outcome, remark) {
  const given = outcome.answer ? answerOf(outcome) : undefined;
  return html`<div class="answer">
    <p><small>${policy} ${outcome.error && given ? "failed, so the answer is" : given ? "answers" : "fails"}</small> ${remark ? html`<span class="tag">${remark}</span>` : nothing}</p>
    ${given ? html`<b>${icon(toneOf(given.action))}${inWords(given)}</b><p>${prose(given.reason)}</p>` : nothing}
    ${outcome.error ? html`<p>${icon("bad")} ${outcome.error}</p>` : nothing}
    ${outcome.output ? html`<pre>${outcome.output}</pre>` : nothing}
  </div>`;
}

/**
 * Plain values in a list, and the larger parts folded.
 * @param {unknown} value
 * @returns {unknown}
 */
function outline(value) {
  /** @param {unknown} it */
  const isNested = (it) => typeof it === "object" && it !== null && Object.keys(it).length > 0;
  const entries = Object.entries(value ?? {});
  const plain = entries.filter(([, it]) => !isNested(it));
  return html`${facts(plain.map(([key, it]) => [key, html`<code>${typeof it === "string" && it ? it : JSON.stringify(it)}</code>`]))}
    ${entries.filter(([, it]) => isNested(it)).map(([key, it]) => html`<details ?open=${JSON.stringify(it).length < UNFOLDED && !Array.isArray(it)}><summary>${key}</summary>${outline(it)}</details>`)}`;
}

/**
 * @param {import("../live.js").Live} live
 * @param {string} service
 */
function replayer(live, service) {
  /** @type {Feed<Schemas["PolicyView"][]>} */
  const policies = live.feed("policies?all=true", { pause: 60_000 });
  /** @type {unknown} */
  let result = nothing;
  let isBusy = false;

  /** @type {(decision: Decision, policy: string, text: string) => Promise<unknown>} */
  const ask = async (decision, policy, text) => {
    /** @type {unknown} */
    let settings;
    try {
      settings = text ? JSON.parse(text) : undefined;
    } catch {
      return notices([{ tone: "bad", title: 'The settings must be a JSON object, such as {"requests": 100}' }]);
    }
    try {
      /** @type {Outcome & {differs: boolean}} */
      const replayed = await post("replay", { policy, decision, settings });
      const same = command(
        "policy",
        "replay",
        policy,
        service,
        "--hook",
        decision.hook,
        ...(text ? ["--settings", text] : []),
      );
      return html`${answer(policy, replayed, replayed.differs ? "different decision" : "same decision")}
        <p class="muted">To replay all recorded decisions:</p><code class="command">${same}</code>`;
    } catch (error) {
      return notices([{ tone: "bad", title: asApiError(error).message }]);
    }
  };
  /** @param {Decision} decision */
  return (decision) => {
    /** @param {Event & {target: HTMLFormElement}} event */
    const submit = async (event) => {
      event.preventDefault();
      if (isBusy) return;
      const fields = new FormData(event.target);
      [isBusy, result] = [true, html`<p class="muted">Asking…</p>`];
      live.redraw();
      result = await ask(decision, String(fields.get("policy")), String(fields.get("settings")).trim());
      isBusy = false;
      live.redraw();
    };
    const able = (policies.data ?? []).filter((it) => !it.from_file && it.hooks.includes(decision.hook));
    if (policies.data && able.length === 0)
      return empty(`No named policy implements the ${decision.hook} hook. Add your own:`, "meshnode policy add FILE");
    const other = able.find((it) => it.name !== decision.policy);
    return html`<div class="card">
      <form class="replay" @submit=${submit}>
        <label class="field">Policy <select name="policy">${able.map((it) => html`<option ?selected=${it === other}>${it.name}</option>`)}</select></label>
        <label class="field">Settings, as JSON <input name="settings" placeholder="as recorded" autocomplete="off" spellcheck="false"></label>
        <button ?disabled=${able.length === 0}>Ask</button>
      </form>
      <div role="status">${result}</div>
    </div>`;
  };
}

/**
 * @param {import("../main.js").Context} context
 * @param {string} service
 * @param {string} id
 */
export function decisionPage({ live }, service, id) {
  /** @type {Decision | undefined} It stays on the page when the mesh drops it. */
  let decision;
  /** @type {Feed<Schemas["Why"]>} */
  const why = live.feed(path`why/${service}`, {
    pause: 10_000,
    received({ decisions }) {
      decision ??= identify(decisions).find((it) => it.id === id)?.decision;
    },
  });
  const replay = replayer(live, service);
  const above = [
    html`<a href="#/">Overview</a>`,
    serviceLink(service),
    html`<a href=${to("rollouts", ...service.split("/"))}>Rollout</a>`,
  ];

  return () => {
    if (!why.data) return waiting("Decision", why);
    if (!decision)
      return html`${heading(above, "Decision")}${empty("This decision is no longer stored. A service keeps only its most recent decisions.")}`;
    const { hook, policy, revision, at, overruled, shadow, digest } = decision;
    return html`${heading(above, `Decision: ${hook}`)}
      <p class="lead">Decided ${ago(at)}${revision ? `, about revision ${revision}` : ""}${digest && html`, by the module <code>${digest.slice(7, 19)}</code>`}.</p>
      ${notices(overruled ? [{ tone: "warning", title: "The mesh did not follow this answer", reason: overruled }] : [])}
      <div class="columns">
        <div>
          ${section("Answer", html`<div class="card">${answer(policy, decision)}</div>`)}
          ${shadow ? section("Shadow", html`<div class="card">${answer(shadow.policy, shadow, shadow.disagrees ? "disagrees" : "agrees")}</div>`) : nothing}
          ${section("What would another policy answer?", replay(decision))}
        </div>
        ${section("Question", html`<div class="card outline">${outline(decision.question)}</div>`)}
      </div>`;
  };
}
