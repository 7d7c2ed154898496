// One sample, over the page that it was opened from.

import { ACTIONS, showAction } from "./actions.js";
import { ask } from "./api.js";
import { button, failure, fill, h, isTyping, loading, number, toast } from "./dom.js";
import { captionEditor, forgetTypedAhead, typeAhead } from "./editor.js";
import { mediaOf, releaseClips } from "./media.js";
import { NO_SAMPLE, canChange, chosenVersion, go, linkTo, noteNewest, route, set, view } from "./state.js";

const element = document.getElementById("viewer");
const FOLLOWERS = 100;
let [turn, listing] = [null, null];
/** The open sample's place in the listing: -1 if it is not listed, and null if it was not opened from there. */
let at = null;

/** The first of these samples that a view lists, with its place. */
const firstListed = (own, keys) => ask("place", { view: own, keys });

/** The URL's place is checked, since the list may have been made anew. Gives the sample's tile too. */
async function placeOf(key) {
  if (!listing || !/^\d{1,9}$/.test(route().at)) return [null];
  const tile = await listing.tile(Number(route().at));
  if (tile?.key === key) return [Number(route().at), tile];
  const found = await firstListed(listing.view, [key]);
  return found ? [found.place, await listing.tile(found.place)] : [-1];
}

/** Goes on to the next sample that is left, once the open one has gone from its split. */
async function leave({ version }) {
  const places = Array.from({ length: at === null ? 0 : FOLLOWERS }, (_, i) => at + 1 + i);
  const find = async () => {
    const tiles = await Promise.all(
      places.filter((place) => place < listing.total).map((place) => listing.tile(place)),
    );
    return (
      tiles.length &&
      firstListed(
        { ...view(), version },
        tiles.map((tile) => tile.key),
      )
    );
  };
  const next = await find().catch(() => null); // the whole split may have gone
  history.replaceState(history.state, "", linkTo(next ? { sample: next.key, at: next.place } : NO_SAMPLE));
}

async function step(by) {
  const next = at === null ? -1 : at + by;
  try {
    const tile = next >= 0 && (await listing.tile(next));
    if (tile) {
      at = next;
      go({ sample: tile.key, at }, { replaces: true });
    }
    return Boolean(tile);
  } catch (error) {
    toast(error.message);
    return false;
  }
}

const close = () => go(NO_SAMPLE);

element.addEventListener("keydown", (event) => {
  const isFree = !isTyping(event) && !event.target.matches("video") && !event.altKey;
  const isLocked = canChange() && element.querySelector("textarea")?.readOnly;
  if (event.isComposing) return;
  if (isLocked && typeAhead(event)) event.stopPropagation();
  else if (event.key === "Escape") close();
  else if (event.key === "PageDown" || (isFree && event.key === "ArrowRight")) step(1);
  else if (event.key === "PageUp" || (isFree && event.key === "ArrowLeft")) step(-1);
  else return;
  event.preventDefault();
});

function bar(sample) {
  const act = (kind) => () =>
    showAction(
      kind,
      { view: { ...view(), version: sample.version }, number: sample.number },
      1,
      kind !== "repeats" ? leave : null,
    );
  return h(
    ".top",
    null,
    button("", "← Back", close, { title: "Escape" }),
    at !== null &&
      h(
        ".row",
        null,
        button("", "‹", () => step(-1), {
          "aria-label": "Previous sample",
          title: "Page Up",
          disabled: at <= 0,
        }),
        h(
          "span.muted.position",
          null,
          at < 0 ? "not in the list" : `${number(at + 1)} of ${number(listing.total)}`,
        ),
        button("", "›", () => step(1), {
          "aria-label": "Next sample",
          title: "Page Down",
          disabled: at + 1 >= listing.total,
        }),
      ),
    h("h2.grow", null, sample?.origin),
    sample &&
      canChange() &&
      ["move", "repeats", "remove"].map((kind) =>
        button(kind === "remove" ? ".danger" : "", ACTIONS[kind].label, act(kind)),
      ),
  );
}

function pairs(title, entries) {
  return h(
    "section",
    null,
    h("h3", null, title),
    h(
      "dl",
      null,
      entries.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]),
    ),
  );
}

function details(sample, editor) {
  const partner =
    sample.partner && button(".link", sample.partner, () => go({ sample: sample.partner, at: "" }));
  const fields = sample.fields.filter(({ name, error }) => error || name !== "caption");
  return h(
    ".details",
    null,
    editor &&
      h("section", null, h("h3", null, sample.captions.length > 1 ? "Captions" : "Caption"), editor.element),
    sample.pending.length &&
      h(
        "p.notice.warn",
        null,
        h("strong", null, "Pending: "),
        `${sample.pending.join(", ")}. Loaders that need this refuse the set until it is updated.`,
      ),
    pairs("Sample", [
      ["key", sample.key],
      ["origin", sample.origin],
      ["split", sample.split],
      ...sample.facts,
      ...(partner ? [["paired with", partner]] : []),
    ]),
    fields.length &&
      pairs(
        "Fields",
        fields.map(({ name, value, error }) => [
          name,
          h(error ? "span.bad" : "span.mono", null, error ?? value),
        ]),
      ),
  );
}

/** Shows the sample that the URL names. `list` is the grid's listing, if the grid is beneath. */
export async function showSample(list) {
  const own = (turn = {});
  listing = list;
  if (element.hidden) {
    at = null;
    fill(element, bar(null), loading("Reading the sample…"));
  }
  element.hidden = false;
  element.querySelectorAll("textarea").forEach((box) => (box.readOnly = true));
  const wasTyping = !element.contains(document.activeElement) || !document.activeElement.matches("button");
  element.focus();
  const { sample: key, buckets } = route();
  try {
    const [place, tile] = await placeOf(key).catch(() => [null]);
    if (own !== turn) return;
    at = place;
    if (tile) history.replaceState(history.state, "", linkTo({ at }));
    const sample = await ask("sample", {
      split: set.about.split,
      version: chosenVersion(),
      key,
      likely: tile?.number,
      buckets,
    });
    if (own !== turn) return;
    if (chosenVersion() === null) noteNewest(sample.version);
    const moveOn = async (by) => (by && (await step(by))) || showSample(listing);
    const editor =
      sample.captions && (canChange() || set.about.has_captions) && captionEditor(sample, moveOn);
    const media = mediaOf(sample).filter(Boolean);
    releaseClips(element);
    fill(
      element,
      bar(sample),
      h(
        media.length ? ".body" : ".body.text-only",
        null,
        media.length && h(".media", null, media),
        details(sample, editor),
      ),
    );
    if (editor && canChange() && wasTyping && !document.querySelector("dialog")) editor.focus();
  } catch (error) {
    if (own !== turn) return;
    releaseClips(element);
    fill(
      element,
      bar(null),
      failure(error, () => showSample(listing)),
    );
  }
}

export function hideSample() {
  turn = null;
  forgetTypedAhead();
  releaseClips(element);
  fill(element).hidden = true;
}
