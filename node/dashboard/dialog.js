// The confirmation dialog: what a change will do, and the equivalent command.

import { asApiError } from "./api.js";
import { notices, prose } from "./parts.js";
import { html, nothing, render } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */

/**
 * @typedef {object} Plan
 * @property {unknown[]} effects
 * @property {string} command
 * @property {string} [refusal] Why the value in a field cannot be used.
 * @property {() => Promise<Schemas["Changed"]>} [apply] Absent if there is nothing to do.
 */

/**
 * @typedef {object} Action
 * @property {string} verb
 * @property {string} subject
 * @property {() => Promise<Plan> | Plan} plan
 * @property {(replan: () => void) => unknown} [fields]
 * @property {boolean} [isDestructive] Enter in a field does not confirm it.
 * @property {boolean} [mayChange] Its plan is made again when it is confirmed, and must be the same.
 */

/** @type {import("./parts.js").Notice} */
const CHANGED = {
  tone: "warning",
  title: "Nothing was changed",
  reason: "The mesh has changed since this dialog opened. Read what would happen now, and confirm again.",
};

/**
 * @param {Action} action
 * @param {() => void} onChange
 */
export function confirm({ verb, subject, plan: makePlan, fields, isDestructive, mayChange }, onChange) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.setAttribute("aria-label", `${verb} ${subject}`);
  dialog.addEventListener("close", () => dialog.remove());
  /** @type {{plan?: Plan, error?: string, warnings?: string[], isBusy?: boolean, hasChanged?: boolean}} */
  let now = {};
  let latest = 0;

  /** @param {typeof now} next */
  const show = (next) => {
    now = next;
    const { plan, error, warnings, isBusy, hasChanged } = now;
    const question = html`${fields?.(replan)}
      ${plan?.effects.length ? html`<ul class="effects">${plan.effects.map((it) => html`<li>${prose(it)}</li>`)}</ul>` : nothing}
      ${plan && !plan.refusal ? html`<p class="muted">Equivalent command:</p><code class="command">${plan.command}</code>` : nothing}
      ${isBusy && !plan ? html`<p class="muted">Previewing the change…</p>` : nothing}`;
    const go = html`<button type=${isDestructive ? "button" : "submit"} @click=${isDestructive ? apply : nothing} class=${isDestructive ? "primary destructive" : "primary"} ?disabled=${!plan?.apply || isBusy}>${verb}</button>`;
    /** @type {import("./parts.js").Notice[]} */
    const alerts = [];
    if (error) alerts.push({ tone: "bad", title: "The request failed", reason: error });
    else if (plan?.refusal) alerts.push({ tone: "bad", title: plan.refusal });
    else if (hasChanged) alerts.push(CHANGED);
    const content = html`<form @submit=${isDestructive ? (/** @type {Event} */ event) => event.preventDefault() : apply}>
      <h2>${verb} ${subject}</h2>
      ${warnings ? notices(warnings.map((reason) => ({ tone: "warning", title: "Done, with a warning", reason }))) : question}
      <div role="alert">${notices(alerts)}</div>
      <div class="actions"><button type="button" @click=${() => dialog.close()}>${warnings ? "Close" : "Cancel"}</button>${warnings ? nothing : go}</div>
    </form>`;
    render(content, dialog);
  };
  const replan = async () => {
    const turn = ++latest;
    show({ plan: now.plan, isBusy: true });
    const next = await Promise.resolve()
      .then(makePlan)
      .then(
        (plan) => ({ plan }),
        (error) => ({ error: asApiError(error).message }),
      );
    if (turn === latest) show(next);
  };
  /** @param {Event} event */
  const apply = async (event) => {
    event.preventDefault();
    const { plan, isBusy } = now;
    if (!plan?.apply || isBusy) return;
    show({ plan, isBusy: true });
    try {
      const turn = latest;
      const current = mayChange ? await makePlan() : plan;
      // A field was edited meanwhile, so what was confirmed is no longer what the dialog shows.
      if (turn !== latest) return;
      if (String(current.effects) !== String(plan.effects)) return show({ plan: current, hasChanged: true });
      const { warnings } = await plan.apply();
      warnings.length > 0 ? show({ warnings }) : dialog.close();
    } catch (error) {
      show({ plan, error: asApiError(error).message });
    }
    onChange();
  };
  replan();
  dialog.showModal();
}
