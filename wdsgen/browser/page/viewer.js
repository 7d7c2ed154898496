// One sample, over the page that it was opened from.

import { ACTIONS, showAction } from "./actions.js";
import { ask } from "./api.js";
import { button, failure, fill, h, isTyping, loading, number, toast } from "./dom.js";
import { captionEditor } from "./editor.js";
import { mediaOf, releaseClips } from "./media.js";
import { NO_SAMPLE, canChange, chosenVersion, go, noteNewest, route, set, view } from "./state.js";

const element = document.getElementById("viewer");
let [turn, listing] = [null, null];

/** The open sample's place in the listing, or null if it was not opened from there. */
const place = () => (listing && /^\d{1,9}$/.test(route().at) ? Number(route().at) : null);

async function step(by) {
  const at = place() === null ? -1 : place() + by;
  try {
    const tile = at >= 0 && (await listing.tile(at));
    if (tile) go({ sample: tile.key, at }, { replaces: true });
    return Boolean(tile);
  } catch (error) {
    toast(error.message);
    return false;
  }
}

const close = () => go(NO_SAMPLE);

element.addEventListener("keydown", (event) => {
  const isFree = !isTyping(event) && !event.target.matches("video") && !event.altKey;
  if (event.isComposing) return;
  if (event.key === "Escape") close();
  else if (event.key === "PageDown" || (isFree && event.key === "ArrowRight")) step(1);
  else if (event.key === "PageUp" || (isFree && event.key === "ArrowLeft")) step(-1);
  else return;
  event.preventDefault();
});

function bar(sample) {
  const at = place();
  // Where a sample leaves the list, the next one takes its place.
  const leave = async () => {
    const next = at !== null && (await listing.tile(at + 1));
    go(next ? { sample: next.key } : NO_SAMPLE, { replaces: true });
  };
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
          disabled: at === 0,
        }),
        h("span.muted.position", null, `${number(at + 1)} of ${number(listing.total)}`),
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
  if (element.hidden) fill(element, bar(null), loading("Reading the sample…"));
  element.hidden = false;
  element.querySelectorAll("textarea").forEach((box) => (box.readOnly = true));
  const wasTyping = !element.contains(document.activeElement) || document.activeElement.matches("textarea");
  element.focus();
  const { sample: key, buckets } = route();
  try {
    const tile = place() === null ? null : await listing.tile(place()).catch(() => null);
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
  releaseClips(element);
  fill(element).hidden = true;
}
