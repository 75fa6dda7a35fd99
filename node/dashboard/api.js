// Calling the mesh, through the command that serves this page.

/** @typedef {import("./schema.js").components["schemas"]} Schemas */

export class ApiError extends Error {
  /**
   * @param {string} message
   * @param {string} kind The API's failure kind, or `unreachable`.
   */
  constructor(message, kind) {
    super(message);
    this.kind = kind;
  }
}

/**
 * A path, with each value escaped.
 * @param {TemplateStringsArray} parts
 * @param {(string | number)[]} values
 */
export function path(parts, ...values) {
  return String.raw(parts, ...values.map(encodeURIComponent));
}

/**
 * @param {string} address
 * @param {RequestInit} options
 */
export async function request(address, options) {
  const response = await fetch(address, options).catch((error) => {
    const why =
      error.name === "TimeoutError"
        ? "the mesh did not respond"
        : "the meshnode command that serves this page has exited";
    throw new ApiError(why, "unreachable");
  });
  if (response.ok) return response;
  const failure = await response.json().catch(() => undefined);
  if (!failure) throw new ApiError("this URL has expired; open the one that `meshnode ui` printed", "unreachable");
  throw new ApiError(failure.error, response.status === 502 ? "unreachable" : failure.kind);
}

/** @param {string} route */
export async function get(route) {
  return (await request(`v1/${route}`, { signal: AbortSignal.timeout(15_000) })).json();
}

/**
 * @param {string} address
 * @param {unknown} body
 */
export async function post(address, body) {
  return (await request(address, { method: "POST", body: JSON.stringify(body) })).json();
}

/** @param {unknown} error */
export function asApiError(error) {
  return error instanceof ApiError ? error : new ApiError("the connection was lost", "unreachable");
}
