// The changes made in this tab, and taking them back. An undo is a new version that equals an earlier one.

import { ask } from "./api.js";
import { button, toast } from "./dom.js";
import { noteNewest, tell } from "./state.js";

const made = [];
let undoing = Promise.resolve();

/** Notes a change, and offers to undo it. */
export function noteChange({ before, version }, words) {
  if (version === before) return;
  made.push({ before, version, words });
  noteNewest(version);
  toast(words, button(".quiet", "Undo", undo));
}

/** Each undo waits for the one before, which gives it the version to start from. */
export const undo = () => (undoing = undoing.then(undoLast));

async function undoLast() {
  const last = made.pop();
  if (!last) return toast("This tab has no change to undo. The history has earlier ones.");
  try {
    const { version } = await ask("restore", { version: last.before, base: last.version });
    const earlier = made.at(-1);
    if (earlier?.version === last.before) earlier.version = version;
    toast(`Undone: ${last.words}`);
    tell("refresh");
  } catch (error) {
    if (error.status !== 409) made.push(last);
    toast(error.message);
  }
}
