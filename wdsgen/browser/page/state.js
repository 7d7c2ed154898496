// The view, which lives in the URL, and what the page knows of the set.

const TEXTS = [
  "page",
  "split",
  "version",
  "search",
  "where",
  "sort",
  "show",
  "size",
  "buckets",
  "sample",
  "at",
  "theme",
];
const FLAGS = ["descending", "leaks"];
const FILTER = "by.";

/** Tells of a new "route", a new "newest" version, a saved "caption", and changed "drafts". */
export const events = new EventTarget();
export const tell = (name, detail) => events.dispatchEvent(new CustomEvent(name, { detail }));

export const set = {
  /** The server's description. Its version is the one that is listed, which stays while captions are edited. */
  about: null,
  newest: 0,
  /** The newest version that the page shows all of: the listed one, with the captions saved here since. */
  shown: 0,
  /** Those captions, by key. */
  captions: new Map(),
};

export function route() {
  const query = new URLSearchParams(location.search);
  const filters = Object.create(null);
  for (const [name, value] of query) {
    if (name.startsWith(FILTER)) (filters[name.slice(FILTER.length)] ??= []).push(value);
  }
  return {
    ...Object.fromEntries(TEXTS.map((name) => [name, query.get(name) ?? ""])),
    ...Object.fromEntries(FLAGS.map((name) => [name, query.has(name)])),
    filters,
  };
}

/** The URL of the current view with some changes. */
export function linkTo(changes) {
  const { filters, ...values } = { ...route(), ...changes };
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(values)) {
    if (value !== "" && value !== false) query.set(name, value === true ? "1" : value);
  }
  for (const [name, chosen] of Object.entries(filters))
    chosen.forEach((value) => query.append(FILTER + name, value));
  return query.size ? `?${query}` : location.pathname;
}

export function go(changes, { replaces = false } = {}) {
  history[replaces ? "replaceState" : "pushState"](history.state, "", linkTo(changes));
  tell("route");
}

export const UNFILTERED = { search: "", where: "", filters: {} };
export const NO_SAMPLE = { sample: "", at: "" };

/** The view as the server takes it. */
export function view() {
  const { search, where, filters, sort, descending, buckets } = route();
  const { split, version, generation } = set.about;
  return { split, version, generation, search, where, filters, sort, descending, buckets };
}

/** The version that the user has chosen to look at, or null for the newest. */
export const chosenVersion = () => (/^[1-9]\d{0,14}$/.test(route().version) ? Number(route().version) : null);
export const canChange = () => !set.about.read_only && chosenVersion() === null;

export function noteNewest(version) {
  if (version === set.newest) return;
  set.newest = version;
  tell("newest");
}
