import assert from "node:assert/strict";
import { test } from "node:test";

// lit-html needs this much of a document to load.
globalThis.document = { createTreeWalker() {} };
const { rateMeter } = await import("../usage.js");

/** Each reading is two seconds after the last, and the mesh saw no request while it measured. */
function rates(readings, isNew = true) {
  const meter = rateMeter();
  return readings.map((counts, at) => {
    const [requests, errors] = counts ?? [];
    const tasks = counts ? [{ task: "a", requests, errors, requests_per_second: 0, errors_per_second: 0 }] : [];
    const [task] = meter(tasks, 2_000 * at, () => isNew);
    return task && `${task.requests_per_second} ${task.errors_per_second}`;
  });
}

test("requests between two measurements are counted, from a new task's first", () => {
  assert.deepEqual(rates([undefined, [10, 4], [30, 4]]), [undefined, "5 2", "10 0"]);
});

test("counts from before the page was opened, or that were out of reach, are no burst", () => {
  assert.deepEqual(rates([[900, 90]]), ["0 0"]);
  assert.deepEqual(rates([undefined, [900, 90]], false), [undefined, "0 0"]);
  const dip = [900, 300, 310, 940, 960].map((requests) => [requests, 0]);
  assert.deepEqual(rates(dip), ["0 0", "0 0", "0 0", "0 0", "10 0"]);
});
