// One decision: what was asked, what was answered, and what another policy would answer.

import { asApiError, path, post } from "../api.js";
import { answerOf, identify, inWords, stanceOf } from "../decisions.js";
import { evidence } from "../evidence.js";
import { command } from "../format.js";
import { questionOutline } from "../outline.js";
import { ago, empty, heading, icon, notices, prose, section, serviceLink, toneOf, waiting } from "../parts.js";
import { keptRollouts, owns, rolloutLink } from "../rollouts.js";
import { html, nothing } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Decision } from "../decisions.js" */
/** @import { Feed } from "../live.js" */
/** @typedef {{answer?: unknown, error?: string | null, output?: string}} Outcome */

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
 * The decision as another policy should see it: without what the first one had noted for itself.
 * @param {Decision} decision
 */
function withoutMemo(decision) {
  const question = /** @type {{context?: object}} */ (decision.question);
  return { ...decision, question: { ...question, context: { ...question.context, memo: null } } };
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
  /** @type {string | undefined} */
  let chosen;

  /** @type {(decision: Decision, policy: string, text: string) => Promise<unknown>} */
  const ask = async (decision, policy, typed) => {
    const isOther = policy !== decision.policy;
    // With no settings, a policy would get those that were recorded, which are the first one's.
    const text = typed || (isOther ? "{}" : "");
    /** @type {unknown} */
    let settings;
    try {
      settings = text ? JSON.parse(text) : undefined;
    } catch {
      // It is refused below, as anything else that is no object.
    }
    if (text && (typeof settings !== "object" || settings === null || Array.isArray(settings)))
      return notices([{ tone: "bad", title: 'The settings must be a JSON object, such as {"requests": 100}' }]);
    try {
      /** @type {Outcome & {differs: boolean}} */
      const replayed = await post("replay", { policy, decision: isOther ? withoutMemo(decision) : decision, settings });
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
    chosen ??= (other ?? able[0])?.name;
    /** @param {{target: HTMLSelectElement}} event */
    const choose = ({ target }) => {
      // What was typed and answered was for the policy before.
      /** @type {HTMLInputElement} */ (target.form?.elements.namedItem("settings")).value = "";
      [chosen, result] = [target.value, nothing];
      live.redraw();
    };
    return html`<div class="card">
      <form class="replay" @submit=${submit}>
        <label class="field">Policy <select name="policy" @change=${choose}>${able.map((it) => html`<option ?selected=${it === other}>${it.name}</option>`)}</select></label>
        <label class="field">Settings, as JSON <input name="settings" placeholder=${chosen === decision.policy ? "as recorded" : "its defaults"} autocomplete="off" spellcheck="false"></label>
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
  /** @type {unknown} */
  let question;
  /** @type {Feed<Schemas["Why"]>} */
  const why = live.feed(path`why/${service}`, {
    pause: 10_000,
    received({ decisions }) {
      decision ??= identify(decisions).find((it) => it.id === id)?.decision;
    },
  });
  const replay = replayer(live, service);
  /** @type {Feed<Schemas["ServiceStatus"]>} */
  const status = live.feed(path`services/${service}`, { pause: 30_000 });

  return () => {
    if (!why.data) return waiting("Decision", why);
    const rollout = status.data && keptRollouts(status.data).findLast((it) => decision && owns(it, decision));
    const above = [
      html`<a href="#/">Overview</a>`,
      serviceLink(service),
      ...(rollout ? [rolloutLink(service, rollout)] : []),
    ];
    if (!decision)
      return html`${heading(above, "Decision")}${empty("This decision is no longer stored. A service keeps only its most recent decisions.")}`;
    const { hook, policy, revision, at, overruled, shadow, digest, comparison } = decision;
    question ??= questionOutline(decision.question);
    return html`${heading(above, `Decision: ${hook}`)}
      <p class="lead">Decided ${ago(at)}${revision ? `, about revision ${revision}` : ""}${digest && html`, by the module <code>${digest.slice(7, 19)}</code>`}.</p>
      ${notices(overruled ? [{ tone: "warning", title: "The mesh did not follow this answer", reason: overruled }] : [])}
      <div class="columns">
        <div>
          ${section("Answer", html`<div class="card">${answer(policy, decision)}</div>`)}
          ${shadow ? section("Shadow", html`<div class="card">${answer(shadow.policy, shadow, stanceOf(shadow, hook))}</div>`) : nothing}
          ${section("What would another policy answer?", replay(decision))}
        </div>
        ${section("Question", html`<div class="card outline">${question}</div>`)}
      </div>
      ${comparison ? section("Evidence", evidence(comparison)) : nothing}`;
  };
}
