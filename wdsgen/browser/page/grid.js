// A grid that has elements only for the tiles in sight, however many samples it lists.

import { afterPause, fill, h } from "./dom.js";
import { set } from "./state.js";
import { tileContent, way } from "./tile.js";

const [GAP, PADDING, TEXT_HEIGHT, PROMPT_HEIGHT] = [12, 16, 66, 132];
/** Browsers lay out nothing much taller. A longer grid scrolls truly at its ends, and faster in between. */
const [TALLEST, TRUE_END] = [8e6, 1e6];

export class Grid {
  #tiles = new Map();
  #offset = 0;
  #scrollTop = 0;
  #active = 0;
  #anchor = 0;

  /** `on` has what to call: open(place), selection(), scrolled(place) and failed(error). */
  constructor(listing, tileWidth, canSelect, on) {
    Object.assign(this, { listing, tileWidth, canSelect, on });
    this.layer = h(".layer");
    this.extent = h(".extent", null, this.layer);
    this.element = h(
      ".grid",
      {
        role: "listbox",
        tabIndex: 0,
        "aria-label": "Samples",
        "aria-multiselectable": String(canSelect),
        onscroll: () => this.#scrolled(),
        onkeydown: (event) => this.#key(event),
      },
      this.extent,
    );
    this.element.classList.toggle("prompts", !way());
    this.settle = afterPause(120, () => this.#settled());
    this.resizes = new ResizeObserver(() => this.#layOut());
  }

  /** Call it once the grid is in the page. */
  start(place) {
    this.#layOut();
    this.#active = this.#anchor = Math.max(Math.min(place, this.listing.total - 1), 0);
    this.#moveTo(this.#top(this.#active) - PADDING);
    this.resizes.observe(this.element);
  }

  stop() {
    this.resizes.disconnect();
  }

  #layOut() {
    const room = this.element.clientWidth - 2 * PADDING + GAP;
    if (room <= GAP) return;
    const columns = Math.max(Math.round(room / (this.tileWidth * (way() ? 1 : 1.5) + GAP)), 1);
    const first = this.columns ? this.#firstInSight() : 0;
    const isReflowed = columns !== this.columns;
    this.columns = columns;
    this.width = Math.floor(room / columns - GAP);
    this.step = (way() ? this.width + TEXT_HEIGHT : PROMPT_HEIGHT) + GAP;
    this.height = this.element.clientHeight;
    // There is room below the last row, so that the selection's bar never hides it.
    const whole = Math.ceil(this.listing.total / columns) * this.step + 2 * PADDING + 56;
    this.lastOffset = Math.max(whole - this.height, 0);
    this.lastScroll = Math.min(this.lastOffset, TALLEST);
    this.extent.style.height = `${this.lastScroll + this.height}px`;
    this.layer.style.setProperty("--width", `${this.width}px`);
    this.layer.style.setProperty("--height", `${this.step - GAP}px`);
    this.#moveTo(isReflowed ? this.#top(first) - PADDING : this.#offset);
  }

  #top = (place) => PADDING + Math.floor(place / this.columns) * this.step;
  #firstInSight = () => Math.round(this.#offset / this.step) * this.columns;

  /** From a position between 0 and `from` to one between 0 and `to`. */
  #mapped(position, from, to) {
    if (from === to || position <= TRUE_END) return position;
    if (position >= from - TRUE_END) return to - (from - position);
    return TRUE_END + ((position - TRUE_END) * (to - 2 * TRUE_END)) / (from - 2 * TRUE_END);
  }

  #moveTo(offset) {
    this.#offset = Math.max(Math.min(offset, this.lastOffset), 0);
    this.element.scrollTop = this.#mapped(this.#offset, this.lastOffset, this.lastScroll);
    this.#scrollTop = this.element.scrollTop;
    this.#draw(true);
  }

  #scrolled() {
    const { scrollTop } = this.element;
    const moved = scrollTop - this.#scrollTop;
    this.#scrollTop = scrollTop;
    // A wheel moves the tiles by its own distance, and only the scroll bar leaps.
    const isLeap = Math.abs(moved) > 2 * this.height;
    const isExact = isLeap || this.lastOffset === this.lastScroll;
    this.#offset = isExact ? this.#mapped(scrollTop, this.lastScroll, this.lastOffset) : this.#offset + moved;
    this.#draw(!isLeap);
    this.settle();
  }

  #settled() {
    if (!this.element.isConnected) return;
    if (this.lastOffset > this.lastScroll) this.#moveTo(this.#offset);
    else this.#draw(true);
    this.on.scrolled(this.#firstInSight());
  }

  /** Unless it `fetches`, it asks the server for no page, since the scroll bar will soon have passed it. */
  #draw(fetches) {
    const first = Math.max(Math.floor(this.#offset / this.step) - 1, 0) * this.columns;
    const stop = Math.min(
      (Math.ceil((this.#offset + this.height) / this.step) + 1) * this.columns,
      this.listing.total,
    );
    for (const [place, element] of this.#tiles) {
      if (place < first || place >= stop) {
        element.remove();
        this.#tiles.delete(place);
      }
    }
    for (let place = first; place < stop; place++) {
      const element = this.#tiles.get(place) ?? this.#newTile(place);
      const left = PADDING + (place % this.columns) * (this.width + GAP);
      element.style.left = `${left}px`;
      element.style.top = `${this.#top(place) - this.#offset + this.#scrollTop}px`;
      element.setAttribute("aria-selected", this.listing.isSelected(place));
      element.classList.toggle("active", place === this.#active);
      if (!element.isAsked && (fetches || this.listing.has(place))) this.#load(place, element);
    }
    this.element.classList.toggle("selecting", this.listing.selected.length > 0);
    if (this.#tiles.has(this.#active))
      this.element.setAttribute("aria-activedescendant", `tile-${this.#active}`);
  }

  #newTile(place) {
    const element = h(".tile.waiting", {
      id: `tile-${place}`,
      role: "option",
      "aria-posinset": place + 1,
      "aria-setsize": this.listing.total,
      onclick: (event) => this.#click(event, place),
    });
    this.#tiles.set(place, element);
    this.layer.append(element);
    return element;
  }

  async #load(place, element) {
    element.isAsked = true;
    try {
      const tile = await this.listing.tile(place);
      if (!element.isConnected) return;
      element.dataset.key = tile.key;
      element.classList.remove("waiting");
      fill(
        element,
        tileContent(tile, this.listing.view, this.width),
        this.canSelect && h(".check", { title: "Select" }),
      );
    } catch (error) {
      element.isAsked = false;
      this.on.failed(error);
    }
  }

  /** Shows a caption that has just been saved. */
  renew(key) {
    for (const element of this.#tiles.values()) {
      const caption = element.dataset.key === key && element.querySelector(".caption");
      if (caption) {
        caption.textContent = caption.title = set.captions.get(key) || "No caption";
        caption.classList.toggle("muted", !set.captions.get(key));
      }
    }
  }

  /** Makes a tile the one that the keyboard is on, and scrolls it into sight. */
  activate(place) {
    this.#active = Math.max(Math.min(place, this.listing.total - 1), 0);
    const top = this.#top(this.#active);
    this.#moveTo(Math.min(Math.max(this.#offset, top + this.step - this.height), top - PADDING));
    this.settle();
  }

  select(start, stop, isSelected) {
    if (!this.canSelect) return;
    this.listing.select(start, stop, isSelected);
    this.#draw(true);
    this.on.selection();
  }

  #toggle(place) {
    this.#anchor = place;
    this.select(place, place + 1, !this.listing.isSelected(place));
  }

  #extend = (place) => this.select(Math.min(place, this.#anchor), Math.max(place, this.#anchor) + 1, true);

  #click(event, place) {
    this.#active = place;
    const isSelecting =
      event.ctrlKey || event.metaKey || event.target.matches(".check") || this.listing.selected.length;
    if (this.canSelect && event.shiftKey) this.#extend(place);
    else if (this.canSelect && isSelecting) this.#toggle(place);
    else this.on.open(place);
  }

  #key(event) {
    const page = Math.max(Math.floor(this.height / this.step), 1) * this.columns;
    const steps = {
      ArrowLeft: -1,
      ArrowRight: 1,
      ArrowUp: -this.columns,
      ArrowDown: this.columns,
      PageUp: -page,
      PageDown: page,
      Home: -Infinity,
      End: Infinity,
    };
    if (event.altKey) return;
    if (event.key in steps) {
      this.activate(this.#active + steps[event.key]);
      if (event.shiftKey) this.#extend(this.#active);
      else this.#anchor = this.#active;
    } else if (event.key === "Enter") this.on.open(this.#active);
    else if (event.key === " ") this.#toggle(this.#active);
    else if (event.key === "a" && (event.ctrlKey || event.metaKey)) this.select(0, this.listing.total, true);
    else if (event.key === "Escape") this.select(0, this.listing.total, false);
    else return;
    event.preventDefault();
  }
}
