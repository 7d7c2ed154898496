// Typed text that has not been saved. The browser keeps it, for each set and apart for each tab.

import { ask } from "./api.js";
import { button, dialog, fill, h } from "./dom.js";
import { events, go, set, tell } from "./state.js";

const TAB = crypto.randomUUID();
/** The drafts that the browser had no room for, or refused to keep. */
const unstored = new Map();

const prefix = () => `wdsgen draft ${set.about.id} `;

function stored() {
  try {
    const names = Object.keys(localStorage).filter((name) => name.startsWith(prefix()));
    return names.map((name) => [name, JSON.parse(localStorage.getItem(name))]);
  } catch {
    return [];
  }
}

/** Every draft, the latest first. Each has a sample's `split` and `key`, and its `earlier` and `typed` captions. */
export function allDrafts() {
  const drafts = [...new Map([...stored(), ...unstored])].map(([name, draft]) => ({ ...draft, name }));
  return drafts.sort((a, b) => b.time - a.time);
}

/** Those of other splits count too, since the sample may have been moved. */
export const draftsOf = ({ key }) => allDrafts().filter((one) => one.key === key);
export const areSame = (a, b) => JSON.stringify(a) === JSON.stringify(b);

/** Keeps this tab's draft for a sample, in place of the draft that it was `replacing`. */
export function keepDraft({ split, key }, earlier, typed, replacing) {
  const name = prefix() + JSON.stringify([split, key, TAB]);
  // What this tab typed earlier stays, unless it is what the new text grew from.
  const own = replacing?.name.startsWith(name) ? replacing.name : `${name} ${Date.now()}`;
  const draft = { split, key, earlier, typed, time: Date.now() };
  try {
    localStorage.setItem(own, JSON.stringify(draft));
    unstored.delete(own);
    if (replacing && replacing.name !== own) dropDraft(replacing);
  } catch {
    unstored.set(own, draft);
  }
  tell("drafts");
  return { ...draft, name: own };
}

/** Drops a draft, unless another tab has typed on in it. */
export function dropDraft({ name, typed }) {
  if (!allDrafts().some((one) => one.name === name && areSame(one.typed, typed))) return;
  unstored.delete(name);
  if (stored().some(([own]) => own === name)) localStorage.removeItem(name);
  tell("drafts");
}

export function showDrafts() {
  const list = h(".list");
  const element = dialog(
    "Unsaved captions",
    h("p.muted", null, "This browser keeps them until you save or discard them."),
    list,
  );
  const notice = h("p.bad", { role: "alert" });
  list.before(notice);
  const open = async ({ split: first, key }) => {
    for (const split of new Set([first, ...Object.keys(set.about.splits)])) {
      const isThere = await ask("sample", { split, key }).catch(
        (error) => void (notice.textContent = error.message),
      );
      if (!isThere) continue;
      element.close();
      return go({ page: "", version: "", split, sample: key, at: "" });
    }
  };
  const entry = (draft) =>
    h(
      ".entry",
      null,
      h(
        ".grow",
        null,
        h(".muted.mono", null, `${draft.split} · ${draft.key}`),
        h(".text", null, draft.typed.join("\n\n")),
      ),
      button("", "Open", () => open(draft)),
      button("", "Discard", () => dropDraft(draft)),
    );
  const draw = () => (allDrafts().length ? fill(list, allDrafts().map(entry)) : element.close());
  events.addEventListener("drafts", draw);
  element.addEventListener("close", () => events.removeEventListener("drafts", draw));
  draw();
}

addEventListener("storage", () => set.about && tell("drafts"));
addEventListener("beforeunload", (event) => unstored.size && event.preventDefault());
