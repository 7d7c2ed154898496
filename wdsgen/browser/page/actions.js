// The dialog that changes many samples: it shows what would happen, and only then offers to do it.

import { ask } from "./api.js";
import { afterPause, button, counted, dialog, fill, h, loading, number, toast } from "./dom.js";
import { set, tell } from "./state.js";
import { thumbnail, way } from "./tile.js";
import { noteChange } from "./undo.js";

const field = (label, control) => h("label.field", null, h("span.muted", null, label), control);
const choices = (name, pairs) =>
  h(
    "select",
    { name },
    pairs.map(([value, label]) => h("option", { value }, label)),
  );
const text = (name, properties) => h("input", { name, required: true, autocomplete: "off", ...properties });

/** For each action: its button, its fields, the server's action for their values, and the words for doing it. */
export const ACTIONS = {
  words: {
    label: "Edit words…",
    title: "Edit words",
    fields: () => [
      field(
        "Action",
        choices("kind", [
          ["replace_words", "Replace"],
          ["add_words", "Add"],
          ["remove_words", "Remove"],
        ]),
      ),
      field("Words", text("text", { autofocus: true })),
      field("With", text("replacement")),
      field(
        "Where",
        choices("at_start", [
          ["", "At the end"],
          ["1", "At the start"],
        ]),
      ),
      field(
        "Match",
        choices("match", [
          ["words", "Whole words"],
          ["tags", "Whole tags"],
          ["anywhere", "Anywhere"],
        ]),
      ),
    ],
    unused: ({ kind }) => [kind !== "replace_words" && "replacement", kind !== "add_words" && "at_start"],
    action: (values) => ({ ...values, at_start: Boolean(values.at_start) }),
    verb: ["Change", "Changed"],
  },
  move: {
    label: "Move…",
    title: "Move to a split",
    fields: () => {
      const others = Object.keys(set.about.splits).filter((name) => name !== set.about.split);
      const value = others[0] ?? (set.about.split === "val" ? "train" : "val");
      return [
        field("Split", text("split", { value, list: "splits", autofocus: true })),
        h(
          "datalist",
          { id: "splits" },
          others.map((name) => h("option", { value: name })),
        ),
      ];
    },
    action: ({ split }) => ({ kind: "move", split: split.trim() }),
    verb: ["Move", "Moved"],
  },
  repeats: {
    label: "Repeats…",
    title: "Set repeats",
    fields: () =>
      field("Times in an epoch", text("repeats", { type: "number", min: 0, value: 2, autofocus: true })),
    action: ({ repeats }) => ({ kind: "repeats", repeats: Number(repeats) }),
    verb: ["Change", "Changed"],
  },
  remove: {
    label: "Remove…",
    title: "Remove samples",
    fields: () =>
      h("p.muted", null, "They leave the next version. Earlier versions keep them, so this can be undone."),
    action: () => ({ kind: "remove" }),
    verb: ["Remove", "Removed"],
  },
};

/** A caption, with what goes struck out and what comes marked. */
function difference(before, after) {
  const [a, b] = [before, after].map((caption) => caption.match(/[\p{L}\p{N}]+|[^]/gu) ?? []);
  const pieces = [];
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    if (a[i] === b[j]) {
      pieces.push(a[i++]);
      j++;
      continue;
    }
    const [gone, come] = nearestAgreement(a, b, i, j);
    pieces.push(
      gone && h("del", null, a.slice(i, i + gone).join("")),
      come && h("ins", null, b.slice(j, j + come).join("")),
    );
    [i, j] = [i + gone, j + come];
  }
  return h(".text", { dir: "auto" }, pieces);
}

/** How many tokens to pass over in each list until three in a row agree again. */
function nearestAgreement(a, b, i, j) {
  for (let sum = 1; sum < 200; sum++) {
    for (let gone = Math.max(sum - (b.length - j), 0); gone <= Math.min(sum, a.length - i); gone++) {
      if ([0, 1, 2].every((next) => a[i + gone + next] === b[j + sum - gone + next]))
        return [gone, sum - gone];
    }
  }
  return [a.length - i, b.length - j];
}

function planned(plan) {
  const picture = ({ split, number: own }) =>
    way() &&
    thumbnail({ split, version: plan.base, number: own }, 64, null, way() === "decoded" ? "latents" : way());
  const rewritten = (one) =>
    h(
      ".entry",
      null,
      picture(one),
      h(
        ".grow",
        null,
        one.before.map((caption, i) => difference(caption, one.after[i])),
      ),
    );
  const plain = (one) => (way() ? picture(one) : h(".entry", null, h(".text", null, one.caption)));
  const remarks = [
    plan.along && `${number(plan.along)} of them go along with their pair, group or picture.`,
    plan.unchanged &&
      `${counted(plan.unchanged, "selected sample stays", "selected samples stay")} the same.`,
    plan.gone &&
      `${counted(plan.gone, "selected sample has", "selected samples have")} left the split meanwhile.`,
    plan.changed - plan.along > plan.examples.length && `Here are ${plan.examples.length}.`,
  ];
  const areCaptions = plan.examples[0]?.before;
  return [
    h(
      "p",
      { role: "status" },
      h("strong", null, `This affects ${counted(plan.changed, "sample")}. `),
      remarks.filter(Boolean).join(" "),
    ),
    h(areCaptions || !way() ? ".list" : ".strip", null, plan.examples.map(areCaptions ? rewritten : plain)),
  ];
}

/** `after` is given the change once it is made, before the page is listed anew. */
export function showAction(kind, selection, count, after) {
  const { title, fields, unused, action, verb } = ACTIONS[kind];
  const [result, notice] = [h(".preview"), h("p.bad", { role: "alert" })];
  const confirm = h(
    kind === "remove" ? "button.danger" : "button.primary",
    { type: "submit", disabled: true },
    verb[0],
  );
  const form = h(
    "form",
    null,
    h(".row.wrap", null, fields()),
    notice,
    result,
    h(
      ".row.end",
      null,
      button("", "Cancel", () => element.close()),
      confirm,
    ),
  );
  const element = dialog(`${title}: ${number(count)} selected`, form);
  let shown = null;
  let turn;

  function values() {
    const hidden = unused?.(Object.fromEntries(new FormData(form))) ?? [];
    for (const control of form.querySelectorAll(".field [name]")) {
      control.disabled = control.parentElement.hidden = hidden.includes(control.name);
    }
    return action(Object.fromEntries(new FormData(form)));
  }

  function forget() {
    [shown, turn, confirm.disabled, confirm.textContent] = [null, {}, true, verb[0]];
    values();
  }

  async function preview() {
    forget();
    const [own, asked] = [turn, values()];
    if (!form.checkValidity())
      return fill(result, h("p.muted", null, "Fill in the fields to see what would change."));
    fill(result, loading("Counting…"));
    try {
      const plan = await ask("preview", { selection, action: asked });
      if (own !== turn) return;
      shown = { action: asked, plan };
      fill(result, planned(plan));
      confirm.disabled = !plan.changed;
      confirm.textContent = `${verb[0]} ${counted(plan.changed, "sample")}`;
      if (kind === "remove") confirm.focus();
    } catch (error) {
      if (own === turn)
        fill(result, h("p.bad", { role: "alert" }, error.message), button("", "Try again", preview));
    }
  }

  async function apply(event) {
    event.preventDefault();
    if (!shown || confirm.disabled) return;
    const { action: asked, plan } = shown;
    [confirm.disabled, confirm.textContent, notice.textContent] = [true, "Working…", ""];
    try {
      const made = await ask("apply", { selection, action: asked, base: plan.base });
      element.close();
      noteChange(made, `${verb[1]} ${counted(plan.changed, "sample")}`);
      await after?.(made);
      tell("refresh");
    } catch (error) {
      if (!element.open) return toast(error.message);
      notice.textContent =
        error.message + (error.status === 409 ? " Here is the preview for the set as it is now." : "");
      preview();
    }
  }

  const previewSoon = afterPause(300, preview);
  form.addEventListener("submit", apply);
  form.addEventListener("input", () => {
    forget();
    previewSoon();
  });
  preview();
}
