// The pages beside the grid: duplicates, skipped samples and the history.

import { showAction } from "./actions.js";
import { ask } from "./api.js";
import { button, counted, empty, h, number, showIn, toast } from "./dom.js";
import { canChange, go, route, set, tell, view } from "./state.js";
import { tileContent } from "./tile.js";
import { noteChange } from "./undo.js";

const ROLES = { keep: "Keep", exact: "Exact copy", near: "Near copy" };
const HISTORY_STEP = 100;

/** The first group in sight. It stays while copies are removed. */
let firstGroup = 0;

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
  const selection = { view: { ...view(), split: tile.split, version }, number: tile.number };
  const role = h(tile.role === "keep" ? "strong.good" : "strong", null, ROLES[tile.role]);
  const open = () => go({ split: tile.split, sample: tile.key, at: "" });
  return h(
    ".copy",
    null,
    h(".row", null, role, h("span.tag", null, tile.split)),
    button(".tile", tileContent(tile, { split: tile.split, version }, 200), open),
    h(".muted.origin", { title: tile.origin }, tile.origin),
    canChange() && button("", "Remove…", () => showAction("remove", selection, 1)),
  );
}

function group({ size, is_leak, tiles }, version) {
  const title = h(
    "h3",
    null,
    `${number(size)} copies `,
    is_leak && h("span.badge.warn", null, "leak between splits"),
  );
  return h(
    "section.group",
    null,
    title,
    h(
      ".copies",
      null,
      tiles.map((tile) => copy(tile, version)),
    ),
  );
}

export function showDuplicates(element, first = firstGroup, starts = false) {
  const [{ version }, only_leaks] = [set.about, route().leaks];
  const search = (label) => button(".primary", label, () => showDuplicates(element, 0, true));
  showIn(element, element.children.length ? null : "Looking…", async () => {
    const found = await ask("duplicates", { version, starts, only_leaks, first });
    if (found.error) return empty("The search failed", found.error, search("Search again"));
    if (!found.is_started) {
      const about = "Find identical, resized and re-compressed copies, within and across splits.";
      return empty(
        "Duplicates and leaks",
        `${about} This reads every sample once.`,
        search("Find duplicates"),
      );
    }
    if (!found.groups) {
      const { turn } = element;
      setTimeout(() => element.isConnected && element.turn === turn && showDuplicates(element, 0), 400);
      const progress = h("progress", { value: found.done, "aria-label": "Progress" });
      return empty("Comparing samples…", "The search goes on if you leave this page.", progress);
    }
    firstGroup = found.first;
    const { searched } = found;
    const again = searched !== version && search(`Search version ${version}`);
    if (!found.all) {
      const words = again
        ? `None is left of those that version ${searched} had.`
        : "No two samples are alike.";
      return empty("No duplicates", words, again);
    }
    const filter = (label, count, leaks) =>
      button("", `${label} (${number(count)})`, () => go({ leaks }), {
        "aria-pressed": String(leaks === only_leaks),
      });
    const selection = { view: { ...view(), version: searched }, copies: only_leaks ? "leaks" : "all" };
    const removeAll = () => showAction("remove", selection, found.copies);
    return [
      heading(
        "Duplicates",
        `Found in version ${searched}. The sample to keep is held out if any is, and else the best original.`,
        h(
          ".segments",
          null,
          filter("All groups", found.all, false),
          filter("Leaks between splits", found.leaks, true),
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
        found.groups.map((one) => group(one, searched)),
      ),
      pager(found.first, found, (to) => showDuplicates(element, to)),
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
