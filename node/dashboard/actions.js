// The changes that the dashboard can make to services and nodes.

import { get, path, post } from "./api.js";
import { command, count, fullName } from "./format.js";
import { html } from "./vendor/lit-html.js";

/** @import { Schemas } from "./api.js" */
/** @import { Action } from "./dialog.js" */
/** @typedef {Schemas["ServiceStatus"]} Status */

const MAX_REPLICAS = 10_000;

/** @param {HTMLInputElement} field */
function replicasRefusal({ validity, valueAsNumber: number }) {
  if (validity.badInput) return "Replicas must be a number, such as 3.";
  if (validity.valueMissing) return "Enter the number of replicas.";
  if (number < 0) return "Replicas cannot be negative. Use 0 to stop every task.";
  if (number > MAX_REPLICAS) return `A service can have at most ${count(MAX_REPLICAS, "replica")}.`;
  return Number.isInteger(number) ? undefined : "Replicas must be a whole number.";
}

/** @type {(status: Status) => Action} */
export function scale(shown) {
  const name = fullName(shown);
  /** @type {{wanted: number, refusal?: string}} */
  let typed = { wanted: shown.replicas };
  /** @param {() => void} replan */
  const fields = (replan) => {
    /** @param {{target: HTMLInputElement}} event */
    const set = ({ target }) => {
      typed = { wanted: target.valueAsNumber, refusal: replicasRefusal(target) };
      replan();
    };
    return html`<label class="field">Replicas <input type="number" min="0" max=${MAX_REPLICAS} required aria-invalid=${typed.refusal != null} value=${shown.replicas} @input=${set}></label>`;
  };
  const plan = async () => {
    const { wanted, refusal } = typed;
    if (refusal) return { effects: [], command: "", refusal };
    /** @type {Status} */
    const status = await get(path`services/${shown.id}`);
    const [change, line] = [wanted - status.replicas, command("scale", `${name}=${wanted}`)];
    if (change === 0) return { effects: [`The service has ${count(status.replicas, "replica")}.`], command: line };
    const effect =
      change > 0
        ? `${count(change, "slot")} will be added.`
        : `The last ${count(-change, "slot")} will be removed, leaving ${wanted || "none"}.`;
    const effects = [
      effect,
      status.state === "suspended"
        ? "No task will start until the service is resumed."
        : change > 0
          ? "A task will start in each."
          : "Their tasks will stop.",
    ];
    if (status.scaling) effects.push("The service's scale policy may change the number again.");
    return { effects, command: line, apply: () => post("v1/scale", { [name]: wanted }) };
  };
  return { verb: "Scale", subject: name, mayChange: true, fields, plan };
}

/** @type {(status: Status) => Action} */
export function remove(status) {
  const name = fullName(status);
  let cascade = false;
  /** @param {() => void} replan */
  const fields = (replan) => {
    /** @param {{target: HTMLInputElement}} event */
    const set = ({ target }) => {
      cascade = target.checked;
      replan();
    };
    return status.consumers.length > 0
      ? html`<label><input type="checkbox" @change=${set}> Also remove the services that depend on it</label>`
      : "";
  };
  const plan = async () => {
    /** @type {Schemas["Changed"]} */
    const { removed, unbound, warnings } = await post("v1/remove", { services: [name], cascade, dry_run: true });
    const effects = [
      ...removed.map(
        (it) => `${it.service} will be stopped and removed, with its revisions. Its named volumes are kept.`,
      ),
      ...unbound.map((it) => `${it.consumer} will be unbound from ${it.provider}, and will keep running.`),
      ...warnings,
    ];
    const confirmed = [
      ...removed.filter((it) => it.cascaded).map((it) => it.service),
      ...unbound.map((it) => it.consumer),
    ];
    const apply = async () => {
      const changed = await post("v1/remove", { services: [name], cascade, confirmed });
      // The service's own page is about to be gone.
      location.hash = "#/";
      return changed;
    };
    return { effects, command: command("rm", name, ...(cascade ? ["--cascade"] : [])), apply };
  };
  return { verb: "Remove", subject: name, isDestructive: true, fields, plan };
}

/** @type {(node: Schemas["NodeView"]) => Action} */
export function drain({ id, name, successor }) {
  /** @param {Schemas["DrainStep"]} step */
  const describe = ({ action, node, reason, volume, ...step }) => {
    const fates = {
      move: `will be relocated to ${node}${volume ? `, without its volume ${volume}` : ""}`,
      stop: "will stop",
      finish: "will be left to finish",
      stay: volume ? `will stay with its volume ${volume}` : `will stay: ${reason}`,
    };
    return `${fullName(step)}.${step.slot} ${step.hands_over ? "will hand over to a replica, and then " : ""}${fates[action]}.`;
  };
  const plan = async () => {
    /** @type {Schemas["DrainStep"][]} */
    const steps = await get(path`drains/${id}`);
    const effects = [`${name} will get no new tasks until it is activated.`, ...steps.map(describe)];
    return {
      effects,
      command: command("node", "drain", successor ? id : name),
      apply: () => post(path`v1/nodes/${id}/drain`, {}),
    };
  };
  return { verb: "Drain", subject: name, mayChange: true, plan };
}

/** @type {(node: Schemas["NodeView"]) => Action} */
export function activate({ id, name, successor, availability }) {
  const effects = [`${name} will get new tasks again. Relocated tasks stay where they are.`];
  if (availability === "removing") effects.push("Its removal from the mesh will be cancelled.");
  const apply = () => post(path`v1/nodes/${id}/activate`, {});
  return {
    verb: "Activate",
    subject: name,
    plan: () => ({ effects, command: command("node", "activate", successor ? id : name), apply }),
  };
}
