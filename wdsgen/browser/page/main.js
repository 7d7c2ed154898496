// Keeps the page in line with its URL and with the set.

import { ask } from "./api.js";
import { button, failure, fill, h, isTyping } from "./dom.js";
import { drawHeader, showKeys } from "./header.js";
import { showDuplicates, showHistory, showSkipped } from "./reviews.js";
import { SamplesPage } from "./samples.js";
import { NO_SAMPLE, canChange, chosenVersion, events, go, noteNewest, route, set } from "./state.js";
import { undo } from "./undo.js";
import { hideSample, showSample } from "./viewer.js";

const POLL_MILLISECONDS = 4000;
const REVIEWS = new Map([
  ["duplicates", showDuplicates],
  ["skipped", showSkipped],
  ["history", showHistory],
]);

const page = document.getElementById("page");
const samples = new SamplesPage();
let [turn, described, listName] = [null, null, null];
/** While a sample is open, the `at` of its URL. Otherwise null. */
let openAt = null;

/** With `refreshes`, it lists the newest version. Otherwise the list stays, so that nothing moves during edits. */
async function render(refreshes) {
  const own = (turn = {});
  const { split, sample, at } = route();
  const wanted = JSON.stringify([split, chosenVersion()]);
  if (refreshes || wanted !== described) {
    described = null;
    try {
      const about = await ask("about", { split, version: chosenVersion() });
      if (own !== turn) return;
      Object.assign(set, { about, shown: about.version, newest: about.newest, captions: new Map() });
      described = wanted;
    } catch (error) {
      if (own !== turn) return;
      hideSample();
      page.inert = false;
      const newest =
        chosenVersion() && button("", "Show the newest version", () => go({ version: "", ...NO_SAMPLE }));
      return fill(
        page,
        failure(error, () => render(true), newest),
      );
    }
    // The key of a sample means nothing in another split.
    if (split && split !== set.about.split) return go({ split: "", ...NO_SAMPLE }, { replaces: true });
  }
  drawHeader();
  const review = REVIEWS.get(route().page);
  page.inert = Boolean(sample);
  if (!sample) hideSample();
  if (review) {
    // The same page keeps its element, and with it its scroll position and the keyboard's place.
    if (page.firstChild.dataset?.page !== route().page)
      fill(page, h(".review", { "data-page": route().page, tabIndex: -1 }));
    if (!sample) review(page.firstChild);
    if (!sample && !document.getElementById("header").contains(document.activeElement))
      page.firstChild.focus();
  } else {
    const wasAway = !samples.element.isConnected;
    if (wasAway) fill(page, samples.element);
    const updated = samples.update(wasAway);
    if (!sample) await updated;
  }
  if (own !== turn) return;
  if (sample) {
    showSample(review ? null : samples.listing);
  } else if (openAt !== null && !review) {
    if (/^\d+$/.test(openAt)) samples.grid?.activate(Number(openAt));
    samples.focus();
  }
  openAt = sample ? at : null;
}

/** A new search, sort or page starts from the newest version, which has the captions that were saved meanwhile. */
function onRoute() {
  const { sample, at, show, size, theme, ...list } = route();
  document.documentElement.dataset.theme = theme;
  const isNewList = listName !== JSON.stringify(list);
  listName = JSON.stringify(list);
  render(isNewList && set.about?.version !== (chosenVersion() ?? set.newest));
}

async function poll() {
  const found = set.about && !document.hidden && (await ask("newest").catch(() => null));
  // An erased sample must leave the page at once. Any other change waits until the user asks for it.
  if (found && found.generation !== set.about.generation) await render(true);
  else if (found && found.version > set.newest) noteNewest(found.version);
  setTimeout(poll, POLL_MILLISECONDS);
}

document.addEventListener("keydown", (event) => {
  if (!set.about || isTyping(event) || document.querySelector("dialog")) return;
  if (event.key === "/" && !page.inert && samples.element.isConnected) samples.search.focus();
  else if (event.key === "?") showKeys();
  else if (event.key === "z" && (event.ctrlKey || event.metaKey) && canChange() && !event.repeat) undo();
  else return;
  event.preventDefault();
});
events.addEventListener("route", onRoute);
events.addEventListener("refresh", () => render(true));
events.addEventListener("newest", drawHeader);
events.addEventListener("drafts", drawHeader);
addEventListener("popstate", () => {
  document.querySelector("dialog")?.close();
  onRoute();
});
onRoute();
setTimeout(poll, POLL_MILLISECONDS);
