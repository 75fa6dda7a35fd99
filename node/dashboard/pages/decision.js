// One decision: what was asked, what was answered, and what another policy would answer.

import { asApiError, path, post } from "../api.js";
import { answerOf, identify, inWords, stanceOf } from "../decisions.js";
import { evidence } from "../evidence.js";
import { command } from "../format.js";
import { questionOutline } from "../outline.js";
import { ago, empty, facts, heading, icon, notices, prose, section, serviceLink, toneOf, waiting } from "../parts.js";
import { keptRollouts, owns, rolloutLink } from "../rollouts.js";
import { html, nothing } from "../vendor/lit-html.js";

/** @import { Schemas } from "../api.js" */
/** @import { Decision } from "../decisions.js" */
/** @import { Feed } from "../live.js" */
/** @typedef {{answer?: unknown, error?: string | null, output?: string}} Outcome */

/**
 * @param {string} policy
 * @param {Outcome} outcome
 * @param {(string | false)[]} [remarks]
 * @param {unknown} [details]
 */
function answer(policy, outcome, remarks = [], details = nothing) {
  const given = outcome.answer ? answerOf(outcome) : undefined;
  return html`<div class="answer">
    <p><small>${policy} ${outcome.error && given ? "failed, so the answer is" : given ? "answers" : "fails"}</small> ${remarks.filter(Boolean).map((it) => html`<span class="tag">${it}</span> `)}</p>
    ${given ? html`<b>${icon(toneOf(given.action))}${inWords(given)}</b><p>${prose(given.reason)}</p>` : nothing}
    ${outcome.error ? html`<p>${icon("bad")} ${prose(outcome.error)}</p>` : nothing}
    ${outcome.output ? html`<pre>${outcome.output}</pre>` : nothing}
    ${details}
  </div>`;
}

/** @param {Schemas["OpinionView"][]} all */
function answers(all) {
  /** @param {Schemas["OpinionView"]} it */
  const item = (it) => {
    const given = facts([
      ["Settings", it.settings && it.settings !== "{}" ? html`<code>${it.settings}</code>` : null],
      ["Memo", it.memo ? html`<code>${it.memo}</code>` : null],
      ["Module", it.digest && html`<code>${it.digest.slice(7, 19)}</code>`],
    ]);
    return html`<li>${answer(it.policy, it, [it.required && "required", it.won && all.length > 1 && "won"], given)}</li>`;
  };
  return html`<ol class="card answers">${all.map(item)}</ol>`;
}

/**
 * The decision as `policy` saw and answered it, if it was asked.
 * @param {Decision} decision
 * @param {string | undefined} policy
 * @returns {Decision | undefined}
 */
function partOf(decision, policy) {
  // A hook can have the same policy twice, and then the winner stands for both.
  if (policy === decision.policy) return decision;
  const own = decision.answers?.find((it) => it.policy === policy);
  if (!own) return undefined;
  const { settings, memo, digest, answer, error } = own;
  return { ...withContext(decision, { settings, memo }), policy: own.policy, digest, answer, error };
}

/**
 * @param {Decision} decision
 * @param {{settings?: string, memo?: string | null}} changes
 */
function withContext(decision, changes) {
  const question = /** @type {{context?: object}} */ (decision.question);
  return { ...decision, question: { ...question, context: { ...question.context, ...changes } } };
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
    const own = partOf(decision, policy);
    // With no settings, a policy would get those that were recorded, which are the winner's.
    const text = typed || (own ? "" : "{}");
    // Nor should it see what the winner had noted for itself.
    const seen = own ?? withContext(decision, { memo: null });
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
      const replayed = await post("replay", { policy, decision: seen, settings });
      const same = command(
        "policy",
        "replay",
        policy,
        service,
        "--hook",
        decision.hook,
        ...(text ? ["--settings", text] : []),
      );
      return html`${answer(policy, replayed, [replayed.differs ? "different decision" : "same decision"])}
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
        <label class="field">Settings, as JSON <input name="settings" placeholder=${partOf(decision, chosen) ? "as recorded" : "its defaults"} autocomplete="off" spellcheck="false"></label>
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
    const { hook, policy, revision, at, overruled, shadow, digest, comparison, answers: all = [] } = decision;
    question ??= questionOutline(decision.question);
    return html`${heading(above, `Decision: ${hook}`)}
      <p class="lead">Decided ${ago(at)}${revision ? `, about revision ${revision}` : ""}${digest && html`, by the module <code>${digest.slice(7, 19)}</code>`}.</p>
      ${notices(overruled ? [{ tone: "warning", title: "The mesh did not follow this answer", reason: overruled }] : [])}
      <div class="columns">
        <div>
          ${all.length > 0 ? section(all.length > 1 ? "Answers" : "Answer", answers(all)) : section("Answer", html`<div class="card">${answer(policy, decision)}</div>`)}
          ${shadow ? section("Shadow", html`<div class="card">${answer(shadow.policy, shadow, [stanceOf(shadow, hook)])}</div>`) : nothing}
          ${section("What would another policy answer?", replay(decision))}
        </div>
        ${section("Question", html`<div class="card outline">${question}</div>`)}
      </div>
      ${comparison ? section("Evidence", evidence(comparison)) : nothing}`;
  };
}
