// Building elements. Text only ever becomes text nodes, and the server's policy forbids parsing any as HTML.

/** An element. A name that starts with "on" is a listener, and one that starts with "--" a CSS variable. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes);
  fill(element, ...children);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value === undefined || value === null) continue;
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name.startsWith("--")) element.style.setProperty(name, value);
    else if (name.includes("-") || name === "role" || name === "list") element.setAttribute(name, value);
    else element[name] = value;
  }
  return element;
}

/** Replaces an element's children. Lists are flattened, and what is false, null or empty is left out. */
export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export function button(selector, label, onclick, properties) {
  return h(`button${selector}`, { type: "button", onclick, ...properties }, label);
}

/** `choices` are pairs of a value and its label. */
export function select(label, choices, value, choose) {
  const options = choices.map(([own, text]) => h("option", { value: own }, text));
  return h(
    "select",
    { "aria-label": label, value, onchange: (event) => choose(event.target.value) },
    options,
  );
}

export const number = (count) => count.toLocaleString("en-US");
export const counted = (count, noun, plural = `${noun}s`) =>
  `${number(count)} ${count === 1 ? noun : plural}`;

export const loading = (text) => h(".state", { role: "status" }, h(".spinner"), h("p", null, text));

export function empty(title, text, ...actions) {
  return h(".state", null, h("h2", null, title), text && h("p", null, text), h(".row", null, actions));
}

export function failure(error, retry, ...actions) {
  const state = empty("That did not work", error.message, retry && button("", "Try again", retry), actions);
  state.setAttribute("role", "alert");
  return state;
}

/** Shows what `load` gives in an element, or why it failed. Of several calls for one element, the last wins. */
export async function showIn(element, waiting, load) {
  const turn = (element.turn = {});
  if (waiting) fill(element, loading(waiting));
  try {
    const content = await load();
    if (element.turn === turn) fill(element, content);
  } catch (error) {
    if (element.turn === turn)
      fill(
        element,
        failure(error, () => showIn(element, waiting, load)),
      );
  }
}

export function toast(text, ...actions) {
  const element = h(".toast", { onclick: () => element.remove() }, h("span", null, text), actions);
  fill(document.getElementById("toasts"), element);
  setTimeout(() => element.remove(), 8000);
}

/** Opens a modal dialog, which leaves the page when it closes. */
export function dialog(title, ...content) {
  const close = button(".quiet", "✕", () => element.close(), { "aria-label": "Close" });
  const element = h("dialog", { "aria-label": title }, h(".top", null, h("h2", null, title), close), content);
  element.addEventListener("close", () => element.remove());
  document.body.append(element);
  element.showModal();
  return element;
}

export const isTyping = (event) => event.target.matches("input, textarea, select");

/** Calls `work` once the calls have paused. */
export function afterPause(milliseconds, work) {
  let timer;
  return () => {
    clearTimeout(timer);
    timer = setTimeout(work, milliseconds);
  };
}

/** Runs `redraw`, and gives the focus back to the control that has the same `data-name`. */
export function keepingFocus(container, redraw) {
  const name = container.contains(document.activeElement) && document.activeElement.dataset.name;
  redraw();
  if (name) [...container.querySelectorAll("[data-name]")].find((one) => one.dataset.name === name)?.focus();
}
