// The page of samples: search, sort, histograms, the grid, and the bar for a selection.

import { ask, picturesLoaded } from "./api.js";
import { ACTIONS, showAction } from "./actions.js";
import {
  afterPause,
  button,
  counted,
  empty,
  failure,
  fill,
  h,
  keepingFocus,
  loading,
  number,
  select,
  toast,
} from "./dom.js";
import { Grid } from "./grid.js";
import { bucketsField, histogram, toggleFilter } from "./histograms.js";
import { Listing } from "./listing.js";
import { UNFILTERED, canChange, events, go, route, set, view } from "./state.js";
import { way, ways } from "./tile.js";

const WIDTHS = { small: 130, "": 190, large: 300 };

export class SamplesPage {
  /** Histograms' titles and bars' labels that have been seen, for the chips of chosen filters. */
  #labels = new Map();

  constructor() {
    const field = (name, properties) =>
      h("input", { type: "search", name, spellcheck: false, autocomplete: "off", ...properties });
    this.search = field("search", {
      "aria-label": "Search",
      title:
        'All words must occur. Use "a phrase", -word to leave out, and name:text for keys and file names.',
      oninput: afterPause(350, () => this.#submit("search", Boolean(route().search))),
    });
    this.where = field("where", {
      className: "mono",
      "aria-label": "Condition",
      oninput: () => this.where.value || this.#submit("where"),
    });
    const onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) this.#submit(event.target.name);
      if (event.key === "ArrowDown") this.focus();
    };
    this.controls = h(".row");
    this.summary = h(".summary");
    this.side = h("aside", { "aria-label": "Filters" });
    this.results = h(".results");
    this.selection = h(".selection", { role: "toolbar", "aria-label": "Selection", hidden: true });
    const filters = button(
      ".narrow-only",
      "Filters",
      () => {
        filters.setAttribute("aria-expanded", this.side.classList.toggle("open"));
      },
      { "aria-expanded": "false" },
    );
    this.element = h(
      ".samples",
      { onkeydown: (event) => this.#key(event) },
      h(
        ".toolbar",
        null,
        filters,
        h(".fields", { role: "search", onkeydown }, this.search, this.where),
        this.controls,
      ),
      h(".beside", null, this.side, h(".main", null, this.summary, this.results, this.selection)),
    );
    events.addEventListener("caption", ({ detail }) => this.grid?.renew(detail));
  }

  #submit(name, replaces = false) {
    const value = this[name].value.trim();
    if (value !== route()[name] && this.element.isConnected) go({ [name]: value }, { replaces });
  }

  #key(event) {
    const isInGrid = event.target === this.grid?.element;
    if (isInGrid && ["Delete", "Backspace"].includes(event.key) && this.listing.selected.length)
      this.#act("remove");
  }

  focus() {
    this.grid?.element.focus({ preventScroll: true });
  }

  /** Brings the page in line with the URL. What has not changed stays as it is, unless the page `wasAway`. */
  async update(wasAway) {
    for (const input of [this.search, this.where]) {
      const wanted = route()[input.name];
      if (input.shown !== wanted && input.value.trim() !== wanted) input.value = wanted;
      input.shown = wanted;
    }
    this.search.placeholder = set.about.has_captions ? "Search captions" : "Search";
    const example = [
      ["width", "width >= 512"],
      ["caption", "len(caption) < 20"],
    ].find(([name]) => set.about.columns.includes(name));
    this.where.placeholder = `where  ${example?.[1] ?? 'key == "…"'}`;
    keepingFocus(this.controls, () => this.#drawControls());
    const { version, generation, ...asked } = view();
    const names = [asked, [version, generation], [way(), route().size, canChange()]].map((one) =>
      JSON.stringify(one),
    );
    const [isNewView, isNewVersion, isNewLook] = names.map((name, i) => name !== this.names?.[i]);
    if (!isNewView && !isNewVersion && !isNewLook && !wasAway) return;
    this.names = names;
    if (isNewView || isNewVersion) this.listing = new Listing(view());
    await this.#show(history.state?.list === names[0] ? history.state.place : 0);
  }

  async #show(place) {
    const [turn, listing] = [(this.turn = {}), this.listing];
    if (!this.grid) fill(this.results, loading("Finding samples…"));
    this.element.setAttribute("aria-busy", "true");
    this.selection.hidden = true;
    let error = null;
    await listing.tile(place).catch((cause) => (error = cause));
    if (turn !== this.turn) return;
    this.element.removeAttribute("aria-busy");
    const hadFocus =
      this.results.contains(document.activeElement) || document.activeElement === document.body;
    this.grid?.stop();
    this.grid = null;
    const clear = button("", "Clear search and filters", () => go({ ...UNFILTERED, sort: "", buckets: "" }));
    if (error)
      fill(
        this.results,
        failure(error, error.status !== 400 && (() => this.#show(place)), error.status === 400 && clear),
      );
    else if (!listing.total)
      fill(this.results, empty("No sample matches", "Try fewer words or filters.", clear));
    else this.#startGrid(place, hadFocus);
    this.#drawSummary(error);
    this.#drawSelection();
    if (listing !== this.counted) this.#countSoon(listing);
  }

  #startGrid(place, takesFocus) {
    const { listing } = this;
    this.grid = new Grid(listing, WIDTHS[route().size] ?? WIDTHS[""], canChange(), {
      open: (at) =>
        listing.tile(at).then(
          (tile) => go({ sample: tile.key, at }),
          (error) => toast(error.message),
        ),
      selection: () => this.#drawSelection(),
      scrolled: (first) => history.replaceState({ list: this.names[0], place: first }, ""),
      failed: (error) => toast(error.message),
    });
    fill(this.results, this.grid.element);
    this.grid.start(place);
    if (takesFocus) this.focus();
  }

  #drawControls() {
    const { sort, descending, size } = route();
    const named = (name, element) => Object.assign(element.dataset, { name }) && element;
    const columns = set.about.columns.map((name) => [name, name]);
    const shows = ways().map(([show, label]) =>
      named(
        show,
        button("", label, () => go({ show }), { "aria-pressed": String(show === way()) }),
      ),
    );
    fill(
      this.controls,
      named(
        "sort",
        select("Sort by", [["", "Source order"], ...columns], sort, (value) => go({ sort: value })),
      ),
      named(
        "order",
        button("", descending ? "↓" : "↑", () => go({ descending: !descending }), {
          "aria-label": "Descending",
          "aria-pressed": String(descending),
          title: descending ? "Descending" : "Ascending",
        }),
      ),
      shows.length > 1 && h(".segments", { role: "group", "aria-label": "Show" }, shows),
      named(
        "size",
        select(
          "Tile size",
          [
            ["small", "Small"],
            ["", "Medium"],
            ["large", "Large"],
          ],
          size,
          (value) => go({ size: value }),
        ),
      ),
    );
  }

  #drawSummary(error) {
    const { total } = this.listing;
    const all = set.about.splits[set.about.split];
    const chips = Object.entries(route().filters).flatMap(([name, values]) =>
      values.map((value) => {
        const label = `${this.#labels.get(name) ?? name}: ${this.#labels.get(`${name} ${value}`) ?? value}`;
        return button(".chip", `${label} ✕`, () => toggleFilter(name, value), {
          "aria-label": `Clear ${label}`,
        });
      }),
    );
    const count = total === all ? counted(all, "sample") : `${number(total)} of ${counted(all, "sample")}`;
    keepingFocus(this.summary, () =>
      fill(
        this.summary,
        !error && h("strong.count", { role: "status" }, count),
        chips,
        h(".grow"),
        this.grid &&
          canChange() &&
          button(".link", "Select all", () => this.grid.select(0, total, true), { "data-name": "all" }),
      ),
    );
  }

  /** They wait for the first pictures and for each other, since on a large set they keep the server busy. */
  #countSoon(listing) {
    if (!this.side.children.length) fill(this.side, loading("Counting…"));
    this.side.setAttribute("aria-busy", "true");
    this.counting = Promise.all([this.counting, picturesLoaded(1500)]).then(() =>
      this.#drawHistograms(listing),
    );
  }

  async #drawHistograms(listing) {
    const found = [];
    const draw = (...content) => {
      if (listing !== this.listing) return;
      this.side.removeAttribute("aria-busy");
      keepingFocus(this.side, () => fill(this.side, content));
      if (this.grid) this.#drawSummary();
    };
    try {
      for (const of_tags of [false, true]) {
        if (listing !== this.listing) return;
        found.push(...(await ask("histograms", { view: listing.view, of_tags })));
        for (const { name, title, bars } of found) {
          this.#labels.set(name, title);
          bars.forEach(({ value, label }) => this.#labels.set(`${name} ${value}`, label));
        }
        const sections = found.map(histogram).filter(Boolean);
        // The earlier tags keep their place, and with it the focus, until the new ones come.
        const earlierTags = of_tags ? null : this.side.querySelector("[data-histogram=tag]");
        earlierTags?.setAttribute("aria-busy", "true");
        draw(
          sections,
          earlierTags,
          of_tags && !sections.length && h("p.muted", null, "The index has nothing to count."),
        );
      }
      this.counted = listing;
    } catch (error) {
      draw(h("p.muted", null, `No histograms. ${error.message}`), set.about.usual_buckets && bucketsField());
    }
  }

  #act(kind) {
    showAction(kind, { view: this.listing.view, places: this.listing.selected }, this.listing.selectedCount);
  }

  #drawSelection() {
    const { selectedCount, total } = this.listing;
    this.selection.hidden = !selectedCount || !this.grid || !canChange();
    const selectAll = (isSelected) => () => {
      this.grid.select(0, total, isSelected);
      this.focus();
    };
    fill(
      this.selection,
      h("strong", { role: "status" }, `${number(selectedCount)} selected`),
      selectedCount < total && button(".quiet", `Select all ${number(total)}`, selectAll(true)),
      Object.entries(ACTIONS).map(([kind, { label }]) =>
        button(kind === "remove" ? ".danger" : "", label, () => this.#act(kind)),
      ),
      button(".quiet", "✕", selectAll(false), { "aria-label": "Clear the selection" }),
    );
  }
}
