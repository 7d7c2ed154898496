// One sample in a grid.

import { loadMedia } from "./api.js";
import { fill, h } from "./dom.js";
import { route, set } from "./state.js";

/** The ways in which this set's tiles can be drawn, as pairs of a value and a label. The first is the default. */
export function ways() {
  const { has_pictures, latents, has_vae } = set.about;
  return [
    has_pictures && ["picture", "Picture"],
    has_pictures && ["crop", "Crop"],
    latents && ["latents", latents === "latents" ? "Latents" : latents],
    latents && has_vae && ["decoded", "Decoded"],
  ].filter(Boolean);
}

/** Undefined for a set with nothing to draw. */
export const way = () => (ways().find(([value]) => value === route().show) ?? ways()[0])?.[0];

/** A tile's picture, which turns into the cause if it cannot be drawn. */
export function thumbnail(place, width, error, chosen = way()) {
  const picture = h("img", { alt: "", draggable: false });
  const frame = h(".thumb", null, picture);
  const fail = ({ message, status }) => {
    const isAbsent = status === 404;
    frame.classList.add(isAbsent ? "absent" : "damaged");
    frame.title = message;
    fill(frame, !isAbsent && h("strong", null, "⚠ Cannot be read"), h("span", null, message));
  };
  const drawing = {
    picture: {},
    crop: { buckets: route().buckets },
    latents: { field: set.about.latents },
    decoded: { field: set.about.latents, decodes: true },
  }[chosen];
  const side = Math.min(64 * Math.ceil((width * devicePixelRatio) / 64), 1024);
  if (error) fail({ message: error });
  else
    loadMedia(picture, "picture", { ...place, side, ...drawing }).then(
      () => frame.classList.add("loaded"),
      fail,
    );
  return frame;
}

const clock = (seconds) =>
  seconds < 60
    ? `${seconds.toFixed(1)} s`
    : `${Math.floor(seconds / 60)}:${String(Math.floor(seconds % 60)).padStart(2, "0")}`;

/** The content of a tile, for a sample of this split and version. */
export function tileContent(tile, { split, version }, width) {
  const saved = split === set.about.split ? set.captions.get(tile.key) : undefined;
  const caption = saved ?? tile.caption;
  const text = caption || (set.about.has_captions ? "No caption" : tile.key);
  return [
    (way() || tile.error) && thumbnail({ split, version, number: tile.number }, width, tile.error),
    h(
      ".badges",
      null,
      tile.seconds && h("span.badge", null, `▶ ${clock(tile.seconds)}`),
      tile.is_pending && h("span.badge.warn", null, "pending"),
    ),
    h(caption ? ".caption" : ".caption.muted", { title: text, dir: "auto" }, text),
    h(".notes.muted", { title: tile.notes.join(" · ") }, tile.notes.join(" · ")),
  ];
}
