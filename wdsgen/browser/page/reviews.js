// The pages beside the grid: duplicates, skipped samples and the history.

import { showAction } from "./actions.js";
import { ask } from "./api.js";
import { button, counted, empty, h, number, showIn, toast } from "./dom.js";
import { canChange, go, route, set, tell, view } from "./state.js";
import { tileContent } from "./tile.js";
import { noteChange } from "./undo.js";

const ROLES = { keep: "Keep", exact: "Exact copy", near: "Near copy" };
const HISTORY_STEP = 100;

/** The version that was searched last. Its groups stay while copies are removed one by one. */
let searched = null;
const removed = new Set();

const heading = (title, text, ...actions) =>
  h(".heading", null, h(".grow", null, h("h2", null, title), h("p.muted", null, text)), actions);

function pager(first, { total, page_size }, turnTo) {
  return (
    total > page_size &&
    h(
      ".row.pager",
      null,
      button("", "Previous", () => turnTo(first - page_size), { disabled: first === 0 }),
      h(
        "span.muted",
        null,
        `${number(first + 1)} to ${number(Math.min(first + page_size, total))} of ${number(total)}`,
      ),
      button("", "Next", () => turnTo(first + page_size), { disabled: first + page_size >= total }),
    )
  );
}

function copy(tile, version) {
  const name = JSON.stringify([version, tile.split, tile.number]);
  const selection = { view: { ...view(), split: tile.split, version }, number: tile.number };
  const element = h(
    ".copy",
    null,
    h(
      ".row",
      null,
      h(tile.role === "keep" ? "strong.good" : "strong", null, ROLES[tile.role]),
      h("span.tag", null, tile.split),
    ),
    button(".tile", tileContent(tile, { split: tile.split, version }, 200), () =>
      go({ page: "", split: tile.split, sample: tile.key, at: "" }),
    ),
    h(".muted.origin", { title: tile.origin }, tile.origin),
    removed.has(name)
      ? h("span.muted", null, "Removed")
      : canChange() &&
          button("", "Remove…", () => showAction("remove", selection, 1, () => removed.add(name))),
  );
  element.classList.toggle("removed", removed.has(name));
  return element;
}

export function showDuplicates(element, first = 0, starts = false) {
  if (starts || !searched || route().version) searched = set.about.version;
  const [version, only_leaks] = [searched, route().leaks];
  const search = (label) => button(".primary", label, () => showDuplicates(element, 0, true));
  showIn(element, element.children.length ? null : "Looking…", async () => {
    const found = await ask("duplicates", { version, starts, only_leaks, first });
    if (found.error) return empty("The search failed", found.error, search("Search again"));
    if (!found.is_started) {
      return empty(
        "Duplicates and leaks",
        "Find identical, resized and re-compressed copies, within and across splits. This reads every sample once.",
        search("Find duplicates"),
      );
    }
    if (!found.groups) {
      const { turn } = element;
      setTimeout(() => element.isConnected && element.turn === turn && showDuplicates(element), 400);
      return empty(
        "Comparing samples…",
        "The search goes on if you leave this page.",
        h("progress", { value: found.done, "aria-label": "Progress" }),
      );
    }
    const again = version !== set.about.version && search("Search the newest version");
    if (!found.all) return empty("No duplicates", `No two samples of version ${version} are alike.`, again);
    const filter = (label, leaks) =>
      button("", label, () => go({ leaks }), { "aria-pressed": String(leaks === only_leaks) });
    const selection = { view: { ...view(), version }, copies: only_leaks ? "leaks" : "all" };
    const removeAll = () => showAction("remove", selection, found.copies, () => (searched = null));
    return [
      heading(
        "Duplicates",
        `In version ${version}. The sample to keep is held out if any is, and else the best original.`,
        h(
          ".segments",
          null,
          filter(`All groups (${number(found.all)})`, false),
          filter(`Leaks between splits (${number(found.leaks)})`, true),
        ),
        again,
        canChange() &&
          found.copies &&
          button(".danger", `Remove ${counted(found.copies, "copy", "copies")}…`, removeAll),
      ),
      !found.total && empty("No leaks", "No sample has a copy in another split."),
      h(
        ".groups",
        null,
        found.groups.map((group) =>
          h(
            "section.group",
            null,
            h(
              "h3",
              null,
              `${number(group.size)} copies `,
              group.is_leak && h("span.badge.warn", null, "leak between splits"),
            ),
            h(
              ".copies",
              null,
              group.tiles.map((tile) => copy(tile, version)),
            ),
          ),
        ),
      ),
      pager(first, found, (to) => showDuplicates(element, to)),
    ];
  });
}

function table(names, rows) {
  return h(
    "table",
    null,
    h(
      "thead",
      null,
      h(
        "tr",
        null,
        names.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      null,
      rows.map((cells) =>
        h(
          "tr",
          null,
          cells.map((cell) => h("td", null, cell)),
        ),
      ),
    ),
  );
}

export function showSkipped(element, first = 0) {
  showIn(element, "Reading the list…", async () => {
    const found = await ask("skipped", { version: set.about.version, first });
    if (!found.total)
      return empty(
        "Nothing was skipped",
        "Samples that --on-error skip leaves out of a conversion are listed here, with the cause.",
      );
    return [
      heading(`${counted(found.total, "sample")} skipped`, "Fix them in the source, and run wdsgen update."),
      table(
        ["Origin", "Cause"],
        found.samples.map(({ origin, cause }) => [h("span.mono", null, origin), cause]),
      ),
      pager(first, found, (to) => showSkipped(element, to)),
    ];
  });
}

export function showHistory(element, limit = HISTORY_STEP) {
  showIn(element, element.children.length ? null : "Reading the history…", async () => {
    const versions = await ask("history", { limit });
    const base = versions[0].version;
    const restore = (version) => async () => {
      try {
        noteChange(await ask("restore", { version, base }), `Restored version ${version}`);
        go({ version: "" }, { replaces: true });
      } catch (error) {
        toast(error.message);
      }
      tell("refresh");
    };
    const actions = ({ version, readable }, i) =>
      readable &&
      h(
        ".row.end",
        null,
        button("", "View", () => go({ page: "", version: i ? version : "" }), {
          "aria-label": `View version ${version}`,
        }),
        !set.about.read_only &&
          i > 0 &&
          button("", "Restore", restore(version), { "aria-label": `Restore version ${version}` }),
        !set.about.read_only && i === 0 && versions[1]?.readable && button("", "Undo", restore(version - 1)),
      );
    const counts = (samples) =>
      Object.entries(samples)
        .map(([split, count]) => `${split} ${number(count)}`)
        .join(", ");
    return [
      heading(
        "History",
        "Every change is a version. Undo and Restore make a new version too, so they lose nothing.",
      ),
      table(
        ["Version", "Time", "Change", "Samples", ""],
        versions.map((one, i) => [
          String(one.version),
          one.time && new Date(one.time).toLocaleString(),
          one.words,
          counts(one.samples),
          actions(one, i),
        ]),
      ),
      versions.at(-1).version > 1 &&
        h(
          ".row.pager",
          null,
          button("", "Earlier versions", () => showHistory(element, limit + HISTORY_STEP)),
        ),
    ];
  });
}
