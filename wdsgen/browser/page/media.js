// A sample's pictures, clips and latents, side by side.

import { loadMedia } from "./api.js";
import { fill, h, select } from "./dom.js";
import { set } from "./state.js";

const percent = (part, whole) => `${(100 * part) / whole}%`;

function boxOf({ of: [width, height], box: [left, top, right, bottom] }) {
  return {
    "--left": percent(left, width),
    "--top": percent(top, height),
    "--wide": percent(right - left, width),
    "--tall": percent(bottom - top, height),
  };
}

function cropWords({ of: [width, height], box: [left, top, right, bottom], to, is_stored }) {
  const lost = Math.round(100 * (1 - ((right - left) * (bottom - top)) / (width * height)));
  const enlarged = to && to[0] / (right - left);
  return [
    to ? `${width}×${height} → ${to[0]}×${to[1]}` : `${width}×${height}`,
    lost ? `${lost}% is cut${is_stored ? ", and not stored" : ""}` : "nothing is cut",
    enlarged > 1.05 && `enlarged ${enlarged.toFixed(1)}×`,
  ]
    .filter(Boolean)
    .join(" · ");
}

/** One field. `drawing` has further values for the server, and `crop` is drawn over it. */
function figure(sample, view, { drawing, crop, note, isLarge }) {
  const { title } = view;
  const isClip = view.kind === "clip";
  const media = isClip
    ? h("video", { controls: true, loop: true, playsInline: true, "aria-label": title })
    : h("img", { alt: title });
  const isCut = crop && String(crop.box) !== String([0, 0, ...crop.of]);
  const frame = h(
    ".frame.waiting",
    crop && boxOf(crop),
    media,
    isCut && h(".crop", { "aria-hidden": "true" }),
  );
  frame.classList.toggle("inset", Boolean(crop?.is_stored));
  const setRatio = (width, height) => element.style.setProperty("--ratio", width / height);
  const place = { split: sample.split, version: sample.version, number: sample.number, field: view.field };
  const fail = (error) => {
    frame.className = "frame damaged";
    fill(frame, h("strong", null, "⚠ Cannot be shown"), h("span", null, error.message));
  };

  async function load(part) {
    frame.classList.add("waiting");
    if (isClip) {
      const url = await loadMedia(media, "clip", { ...place, part }, true);
      URL.revokeObjectURL(media.dataset.url);
      media.dataset.url = url;
    } else {
      await loadMedia(
        media,
        "picture",
        { ...place, side: isLarge ? 2048 : 768, moves: true, ...drawing },
        isLarge,
      );
      if (!crop) setRatio(media.naturalWidth, media.naturalHeight);
    }
    frame.classList.remove("waiting");
  }

  const parts = Array.from({ length: view.parts ?? 0 }, (_, i) => [i, `Part ${i + 1} of ${view.parts}`]);
  const element = h(
    "figure",
    null,
    frame,
    h(
      "figcaption",
      null,
      h("strong", null, title),
      note && h("span.muted", null, note),
      parts.length > 1 && select("Part", parts, 0, (part) => load(part).catch(fail)),
    ),
  );
  setRatio(...(crop?.of ?? view.size ?? sample.crop?.to ?? [1, 1]));
  load(0).catch(fail);
  return element;
}

/** Without a picture beside them, latents are shown where their crop lay in it. */
function latentsFigure(sample, view, isLarge, crop) {
  const decodes = set.about.has_vae;
  const notes = [
    decodes ? "decoded by the VAE" : "approximate colours",
    sample.pending.includes("latents") && "out of date",
    crop && cropWords({ ...crop, is_stored: false }),
  ];
  const note = notes.filter(Boolean).join(" · ");
  return figure(sample, view, {
    drawing: { decodes },
    crop: crop && { ...crop, is_stored: true },
    note,
    isLarge,
  });
}

export function mediaOf(sample) {
  const [latents, pictures] = [true, false].map((is) =>
    sample.views.filter((view) => (view.kind === "latents") === is),
  );
  const hasPicture = pictures.some((view) => view.is_target);
  const draw = (view) => {
    const [isLarge, crop] = [view.is_target, view.is_target ? sample.crop : null];
    if (view.kind === "latents") return latentsFigure(sample, view, isLarge, hasPicture ? null : crop);
    return figure(sample, view, { crop, note: crop && cropWords(crop), isLarge });
  };
  const row = (selector, areTargets) => {
    const views = [...pictures, ...latents].filter((view) => view.is_target === areTargets);
    return views.length && h(selector, null, views.map(draw));
  };
  return [row(".targets", true), row(".others", false)];
}

/** Gives back the memory of the clips in an element. */
export function releaseClips(element) {
  for (const video of element.querySelectorAll("video")) {
    URL.revokeObjectURL(video.dataset.url);
    video.removeAttribute("src");
    video.load();
  }
}
