// The histograms beside the grid. A click on a bar narrows the view.

import { button, counted, h, number } from "./dom.js";
import { go, route, set } from "./state.js";

const SHORT_LIST = 8;
const unfolded = new Set();

export function toggleFilter(name, value) {
  const { filters } = route();
  const chosen = filters[name] ?? [];
  filters[name] = chosen.includes(value) ? chosen.filter((one) => one !== value) : [...chosen, value];
  go({ filters });
}

function bar(selector, name, { value, label, samples }, most, ...content) {
  const words = `${label}: ${counted(samples, "sample")}`;
  return button(selector, content, () => toggleFilter(name, value), {
    title: words,
    "aria-label": words,
    "aria-pressed": String((route().filters[name] ?? []).includes(value)),
    "data-name": `${name} ${value}`,
    "--share": samples && Math.max(samples / most, 0.03),
  });
}

function columns(name, bars, most) {
  const ranges = bars.filter(({ value }) => value !== "none");
  const edges = ranges.map(({ value }) => value.split("..")[0]);
  const every = Math.ceil((edges.length * (Math.max(...edges.map((edge) => edge.length)) + 2)) / 36);
  const tick = (i) => (i - 1) % every === 0 && edges[i] && h("span.tick", null, edges[i]);
  return [
    h(
      ".columns",
      null,
      ranges.map((one, i) => bar(".column", name, one, most, tick(i))),
    ),
    rows(name, bars.slice(ranges.length), most),
  ];
}

function rows(name, bars, most) {
  return bars.map((one) =>
    bar(
      ".bar",
      name,
      one,
      most,
      h("span.label", { dir: "auto" }, one.label),
      h("span.muted", null, number(one.samples)),
    ),
  );
}

function foldable(name, bars, most) {
  const rest = h("", { hidden: !unfolded.has(name) }, rows(name, bars.slice(SHORT_LIST), most));
  const label = () => (rest.hidden ? `${bars.length - SHORT_LIST} more` : "Fewer");
  const toggle = button(".link", label(), () => {
    rest.hidden = !rest.hidden;
    unfolded[rest.hidden ? "delete" : "add"](name);
    toggle.textContent = label();
  });
  return [rows(name, bars.slice(0, SHORT_LIST), most), bars.length > SHORT_LIST && [rest, toggle]];
}

/** For a set whose buckets the trainer chooses. */
export function bucketsField() {
  const onchange = (event) =>
    go({ buckets: event.target.value.trim(), filters: { ...route().filters, bucket: [] } });
  return h(
    "label.buckets",
    { title: "An area such as 1024 or 768x512, or a list such as 512x512,640x384" },
    h("span.muted", null, "Aspect buckets"),
    h("input", {
      value: route().buckets,
      placeholder: set.about.usual_buckets,
      "data-name": "buckets",
      onchange,
    }),
  );
}

export function histogram({ name, title, is_range, bars }) {
  const most = Math.max(...bars.map((one) => one.samples), 1);
  const draw = is_range && bars.length > 1 ? columns : foldable;
  const field = name === "bucket" && set.about.usual_buckets && bucketsField();
  return (
    (bars.length || field) &&
    h(
      "section",
      { "aria-label": title, "data-histogram": name },
      h("h3", null, title),
      field,
      draw(name, bars, most),
    )
  );
}
