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
  ].filter(Boolean).join(" · ");
}

/** One field. `drawing` has further values for the server, and `crop` is drawn over it. */
function figure(sample, view, title, { drawing, crop, note, isLarge } = {}) {
  const isClip = view.kind === "clip";
  const media = isClip ? h("video", { controls: true, loop: true, playsInline: true, "aria-label": title }) : h("img", { alt: title });
  const isCut = crop && String(crop.box) !== String([0, 0, ...crop.of]);
  const frame = h(".frame.waiting", crop && boxOf(crop), media, isCut && h(".crop", { "aria-hidden": "true" }));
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
      await loadMedia(media, "picture", { ...place, side: isLarge ? 2048 : 768, moves: true, ...drawing }, isLarge);
      if (!crop) setRatio(media.naturalWidth, media.naturalHeight);
    }
    frame.classList.remove("waiting");
  }

  const parts = Array.from({ length: view.parts ?? 0 }, (_, i) => [i, `Part ${i + 1} of ${view.parts}`]);
  const element = h("figure", null, frame,
    h("figcaption", null,
      h("strong", null, title),
      note && h("span.muted", null, note),
      parts.length > 1 && select("Part", parts, 0, (part) => load(part).catch(fail)),
    ));
  setRatio(...(crop?.of ?? view.size ?? sample.crop?.to ?? [1, 1]));
  load(0).catch(fail);
  return element;
}

function latentsFigure(sample, view, isLarge) {
  const decodes = set.about.has_vae;
  const isStale = sample.pending.includes("latents");
  const note = [decodes ? "decoded by the VAE" : "approximate colours", isStale && "out of date"].filter(Boolean).join(" · ");
  return figure(sample, view, view.title, { drawing: { decodes }, note, isLarge });
}

export function mediaOf(sample) {
  const { views, crop } = sample;
  const draw = (view, isLarge) => {
    if (view.kind === "latents") return latentsFigure(sample, view, isLarge);
    const own = view.is_target ? crop : null;
    return figure(sample, view, view.title, { crop: own, note: own && cropWords(own), isLarge });
  };
  const targets = views.filter((view) => view.is_target).sort((a, b) => (a.kind === "latents") - (b.kind === "latents"));
  const others = views.filter((view) => !view.is_target);
  const hasPicture = targets.some((view) => view.kind !== "latents");
  return [
    targets.length && h(".targets", null, targets.map((view) => draw(view, true))),
    (others.length || (crop && !hasPicture)) &&
      h(".others", null,
        crop && !hasPicture && h("figure", { "--ratio": crop.of[0] / crop.of[1] },
          h(".frame.inset", boxOf(crop), h(".blank")),
          h("figcaption", null, h("strong", null, "crop"), h("span.muted", null, cropWords({ ...crop, is_stored: false })))),
        others.map((view) => draw(view, false))),
  ];
}

/** Gives back the memory of the clips in an element. */
export function releaseClips(element) {
  for (const video of element.querySelectorAll("video")) {
    URL.revokeObjectURL(video.dataset.url);
    video.removeAttribute("src");
    video.load();
  }
}
