// A sample's captions: typing, the text encoder's cut, saving, and conflicts.

import { ask } from "./api.js";
import { afterPause, button, counted, fill, h } from "./dom.js";
import { areSame, draftsOf, dropDraft, keepDraft } from "./drafts.js";
import { canChange, set, tell } from "./state.js";
import { noteChange } from "./undo.js";

/** The latest request for a cut. They wait for each other, since the first has to load the model. */
let cutting = Promise.resolve();

/** What has been typed while the boxes were locked, between one caption and the next. */
let typedAhead = "";

/** Keeps a key for the next box that gets the focus. Returns whether the key was one that types. */
export function typeAhead({ key, ctrlKey, metaKey, altKey }) {
  const isCharacter = [...key].length === 1 && !metaKey && (!ctrlKey || altKey);
  if (isCharacter) typedAhead += key;
  else if (key === "Backspace") typedAhead = [...typedAhead].slice(0, -1).join("");
  return isCharacter || key === "Backspace";
}

export const forgetTypedAhead = () => (typedAhead = "");

/** A text box that grows with its text, and marks the part that the text encoder never reads. */
function captionBox(label, oninput, onkeydown) {
  const [behind, note] = [h(".behind", { "aria-hidden": "true" }), h(".cut-note.muted")];
  const input = h("textarea", {
    "aria-label": label,
    placeholder: "No caption",
    dir: "auto",
    rows: 1,
    onkeydown,
  });
  behind.dir = "auto";
  const mark = (kept) => {
    const characters = [...input.value];
    const cut = kept === null ? "" : characters.splice(kept).join("");
    fill(behind, characters.join(""), cut && h("mark", null, cut), "\u200b");
    return cut;
  };
  const findCut = afterPause(200, () => (cutting = cutting.then(showCut)));
  const showCut = async () => {
    const caption = input.value;
    if (!input.isConnected) return;
    try {
      const { kept } = await ask("cut", { caption });
      if (caption !== input.value) return;
      const cut = [...mark(kept).trim()].length;
      note.textContent =
        kept === null
          ? "The text encoder reads all of it."
          : `The text encoder cuts the marked ${counted(cut, "character")}.`;
      note.classList.toggle("warn", kept !== null);
    } catch (error) {
      note.textContent = `The text encoder's cut is unknown. ${error.message}`;
    }
  };
  const redraw = () => {
    mark(null);
    if (set.about.has_text_model) findCut();
  };
  input.addEventListener("input", () => {
    redraw();
    oninput();
  });
  if (set.about.has_text_model) note.textContent = "Asking the text encoder…";
  const show = (text) => {
    input.value = text;
    redraw();
  };
  return { element: h("", null, h(".caption-box", null, behind, input), note), input, show };
}

/** `done(step)` is called after a save, or with nothing to save, with 1 to move on and 0 to stay. */
export function captionEditor(sample, done) {
  const [fields, notices, status] = [h(".boxes"), h(".notices"), h("span.muted", { role: "status" })];
  let stored = sample.captions;
  let [boxes, draft, error, isSaving] = [[], null, null, false];

  const typed = () => boxes.map((box) => box.input.value);
  const hasConflict = () => draft && !areSame(draft.earlier, stored);

  function show(captions) {
    const label = (i) => (i ? `Caption ${i + 1}` : "Caption");
    boxes = captions.map((_, i) => captionBox(label(i), noteTyping, onKey));
    boxes.forEach((box, i) => box.show(captions[i]));
    fill(
      fields,
      boxes.map((box) => box.element),
    );
    update();
  }

  function noteTyping() {
    if (areSame(typed(), stored)) {
      if (draft) dropDraft(draft);
      draft = null;
    } else {
      draft = keepDraft(sample, draft?.earlier ?? stored, typed(), draft);
    }
    update();
  }

  function onKey(event) {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    event.preventDefault();
    save(event.ctrlKey || event.metaKey ? 0 : 1);
  }

  function discard() {
    if (draft) dropDraft(draft);
    [draft, error] = [null, null];
    show(stored);
    focus();
  }

  function takeUp(other) {
    draft = keepDraft(sample, other.earlier, other.typed, other);
    show(draft.typed);
    focus();
  }

  function keepMine() {
    draft = keepDraft(sample, stored, typed(), draft);
    save(0);
  }

  async function save(step) {
    if (isSaving || hasConflict()) return;
    if (!draft) return done(step);
    [isSaving, error] = [true, null];
    update();
    try {
      const { split, key, number } = sample;
      const made = await ask("save", {
        split,
        key,
        likely: number,
        earlier: draft.earlier,
        typed: draft.typed,
      });
      if (split === set.about.split) {
        if (made.before === set.shown) set.shown = made.version;
        for (const own of made.keys) {
          set.captions.set(own, draft.typed.find((text) => text.trim()) ?? "");
          tell("caption", own);
        }
      }
      dropDraft(draft);
      const others = made.keys.length - 1;
      noteChange(
        made,
        others > 0
          ? `Caption saved, also for ${counted(others, "other sample")} of its group`
          : "Caption saved",
      );
      // The boxes stay locked until the sample is shown anew.
      if (fields.isConnected) done(step);
    } catch (failure) {
      if (failure.details?.captions) stored = failure.details.captions;
      else error = failure;
      isSaving = false;
      update();
      if (typedAhead) focus();
    }
  }

  function notice(kind, title, text, ...actions) {
    return h(
      `.notice.${kind}`,
      { role: "alert" },
      h("strong", null, title),
      h(".text", null, text),
      h(".row", null, actions),
    );
  }

  function update() {
    const others = canChange() ? draftsOf(sample).filter((one) => one.name !== draft?.name) : [];
    const dropOther = (one) => {
      dropDraft(one);
      update();
    };
    fill(
      notices,
      hasConflict() &&
        notice(
          "warn",
          "Conflict: another tab or command has changed this caption to",
          stored.join("\n\n") || "(no caption)",
          button(".primary", "Save mine", keepMine),
          button("", "Keep theirs", discard),
        ),
      error &&
        notice(
          "bad",
          "Not saved. Your text is kept in this browser.",
          error.message,
          button("", "Try again", () => save(0)),
        ),
      others.map((one) =>
        notice(
          "plain",
          "Other unsaved text for this sample",
          one.typed.join("\n\n"),
          button("", "Use it", () => takeUp(one)),
          button("", "Discard it", () => dropOther(one)),
        ),
      ),
    );
    boxes.forEach((box) => (box.input.readOnly = isSaving || !canChange()));
    status.textContent = isSaving ? "Saving…" : draft ? "Not saved yet" : "";
    saveButton.disabled = !draft || isSaving || hasConflict();
    discardButton.hidden = !draft || isSaving;
  }

  function focus() {
    const { input } = boxes[0];
    input.focus({ preventScroll: true });
    input.setSelectionRange(input.value.length, input.value.length);
    if (typedAhead) {
      input.setRangeText(typedAhead, input.value.length, input.value.length, "end");
      typedAhead = "";
      input.dispatchEvent(new Event("input"));
    }
  }

  const saveButton = button(".primary", "Save and next", () => save(1), {
    title: "Enter. Ctrl+Enter saves and stays.",
  });
  const discardButton = button("", "Discard", discard);
  if (canChange()) {
    const own = () => draftsOf(sample).filter((one) => one.split === sample.split);
    own()
      .filter((one) => areSame(one.typed, stored))
      .forEach(dropDraft);
    draft = own()[0] ?? null;
  }
  show(draft?.typed ?? stored);
  const actions = canChange() && h(".row", null, saveButton, discardButton, status);
  return { element: h(".editor", null, fields, notices, actions), focus };
}
