// The samples of one view, fetched a page at a time, and which of them are selected.

import { ask } from "./api.js";

const PAGE = 100;
const KEPT_PAGES = 12;

export class Listing {
  #pages = new Map();
  total = 0;
  /** Sorted, separate [start, stop) places in the view. */
  selected = [];

  constructor(view) {
    this.view = view;
  }

  /** The tile at a place in the view, or undefined past its end. */
  async tile(place) {
    const number = Math.floor(place / PAGE);
    const page = this.#pages.get(number) ?? this.#fetch(number);
    this.#pages.delete(number);
    this.#pages.set(number, page);
    if (this.#pages.size > KEPT_PAGES) this.#pages.delete(this.#pages.keys().next().value);
    return (await page)[place % PAGE];
  }

  has = (place) => this.#pages.has(Math.floor(place / PAGE));

  async #fetch(number) {
    try {
      const { total, tiles } = await ask("tiles", { view: this.view, first: number * PAGE, count: PAGE });
      this.total = total;
      return tiles;
    } catch (error) {
      this.#pages.delete(number);
      throw error;
    }
  }

  isSelected = (place) => this.selected.some(([start, stop]) => start <= place && place < stop);

  get selectedCount() {
    return this.selected.reduce((sum, [start, stop]) => sum + stop - start, 0);
  }

  select(start, stop, isSelected) {
    const outside = this.selected.flatMap(([a, b]) => [
      [a, Math.min(b, start)],
      [Math.max(a, stop), b],
    ]);
    const all = isSelected ? [...outside, [start, stop]] : outside;
    this.selected = all.filter(([a, b]) => a < b).sort(([a], [b]) => a - b);
  }
}
