// The page's address: `#/NAME/NAME?KEY=VALUE`. Filters are kept in it, so that Back and a reload restore them.

function parts() {
  const [route, ...query] = location.hash.slice(2).split("?");
  return { route, query: new URLSearchParams(query.join("?")) };
}

/** Unlike `decodeURIComponent`, this accepts a stray `%`. */
export const routeNames = () =>
  parts()
    .route.split("/")
    .map((it) => new URLSearchParams(`it=${it}`).get("it") ?? "");

/** @param {string} key */
export const parameter = (key) => parts().query.get(key) ?? "";

/**
 * Replaces the history's entry, so that Back does not step through what was typed.
 * @param {string} key
 * @param {string} value An empty one removes the key.
 */
export function setParameter(key, value) {
  const { route, query } = parts();
  value ? query.set(key, value) : query.delete(key);
  history.replaceState(null, "", `#/${route}${query.size > 0 ? `?${query}` : ""}`);
}
