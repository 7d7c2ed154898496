// The header, and the banner beneath it.

import { ask } from "./api.js";
import { button, dialog, fill, h, keepingFocus, number, select, toast } from "./dom.js";
import { allDrafts, showDrafts } from "./drafts.js";
import { NO_SAMPLE, chosenVersion, go, linkTo, route, set, tell } from "./state.js";

const LISTED_VERSIONS = 30;
const KEYS = [
  ["/", "Search"],
  ["Arrows, Home, End", "Move in the grid"],
  ["Enter", "Open the sample. In a caption: save it and go to the next"],
  ["Ctrl+Enter", "Save the caption and stay"],
  ["Shift+Enter", "A line break in the caption"],
  ["Page Down, Page Up", "The next or previous sample. Unsaved text is kept"],
  ["Space, Shift+arrows", "Select"],
  ["Ctrl+A", "Select all that match"],
  ["Delete", "Remove the selection"],
  ["Ctrl+Z", "Undo this tab's last change"],
  ["Escape", "Close the sample, or clear the selection"],
];

let pending = { version: 0 };

export function showKeys() {
  dialog(
    "Keys",
    h(
      "dl.keys",
      null,
      KEYS.map(([keys, words]) => [h("dt", null, h("kbd", null, keys)), h("dd", null, words)]),
    ),
  );
}

function showPending() {
  const [, before, command, after] = pending.note.match(/^([^]*?)`([^]*)`([^`]*)$/) ?? [null, pending.note];
  const copy = () =>
    navigator.clipboard.writeText(command).then(
      () => (copier.textContent = "Copied"),
      (error) => toast(error.message),
    );
  const copier = button("", "Copy", copy);
  dialog(
    "Pending values",
    h("p", null, before),
    command && h(".row", null, h("code.grow", null, command), copier),
    after?.length > 1 && h("p", null, after.replace(/^, o/, "O")),
    h("p.muted", null, "A Loader never delivers a value that was made from an earlier caption or picture."),
  );
}

async function lookForPending(version) {
  pending = { ...pending, version };
  try {
    const found = await ask("pending", { version });
    if (pending.version !== version) return;
    pending = { ...found, version };
    drawHeader();
  } catch {
    pending.version = 0; // it is asked for again when the header is next drawn
  }
}

function toggleTheme() {
  const isDark = route().theme
    ? route().theme === "dark"
    : matchMedia("(prefers-color-scheme: dark)").matches;
  go({ theme: isDark ? "light" : "dark" }, { replaces: true });
}

function tab(page, label) {
  const changes = { page, ...NO_SAMPLE };
  const onclick = (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go(changes);
  };
  return h(
    "a",
    {
      href: linkTo(changes),
      onclick,
      "aria-current": route().page === page ? "page" : null,
      "data-name": label,
    },
    label,
  );
}

function versions() {
  const earlier = Array.from({ length: LISTED_VERSIONS }, (_, i) => set.newest - 1 - i).filter(
    (one) => one >= set.about.oldest,
  );
  const listed = [...new Set([...earlier, chosenVersion() ?? []].flat())].sort((a, b) => b - a);
  return [["", `Version ${set.newest}, newest`], ...listed.map((one) => [one, `Version ${one}`])];
}

function banner() {
  if (chosenVersion() !== null) {
    return [
      `This is version ${chosenVersion()}, which cannot be changed.`,
      button(".link", "Show the newest", () => go({ version: "" })),
    ];
  }
  return (
    set.newest !== set.shown && [
      "Another tab or command has changed the set.",
      button(".link", "Show the newest version", () => tell("refresh")),
    ]
  );
}

export function drawHeader() {
  const { name, url, splits, split, skipped, read_only } = set.about;
  const [header, drafts, version] = [
    document.getElementById("header"),
    allDrafts().length,
    chosenVersion() ?? set.newest,
  ];
  if (pending.version !== version) lookForPending(version);
  const pickers = [
    select(
      "Split",
      Object.entries(splits).map(([own, count]) => [own, `${own} · ${number(count)}`]),
      split,
      (value) => go({ split: value, ...NO_SAMPLE }),
    ),
    select("Version", versions(), chosenVersion() ?? "", (value) => go({ version: value, at: "" })),
  ];
  pickers.forEach((picker, i) => (picker.dataset.name = `picker ${i}`));
  document.title = `${name} · wdsgen`;
  keepingFocus(header, () =>
    fill(
      header,
      h("img", { src: "icon.svg", alt: "wdsgen", width: 18, height: 18 }),
      h("h1", { title: url }, name),
      h(
        "nav",
        null,
        tab("", "Samples"),
        tab("duplicates", "Duplicates"),
        tab("skipped", skipped ? `Skipped (${number(skipped)})` : "Skipped"),
        tab("history", "History"),
      ),
      h(
        ".row.end.controls",
        null,
        drafts && button(".chip.warn", `${number(drafts)} unsaved`, showDrafts, { "data-name": "drafts" }),
        pending.note &&
          button(".chip.warn", `${number(pending.samples)} pending`, showPending, { "data-name": "pending" }),
        read_only && h("span.tag", null, "read-only"),
        pickers,
        button(".quiet", "◐", toggleTheme, {
          "aria-label": "Light or dark",
          title: "Light or dark",
          "data-name": "theme",
        }),
        button(".quiet", "?", showKeys, { "aria-label": "Keys", title: "Keys", "data-name": "keys" }),
      ),
    ),
  );
  fill(document.getElementById("banner"), banner());
}
