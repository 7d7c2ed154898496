"""A file for each section. Its docstring gives the method, and its `measure(run)` yields rows."""

SECTIONS = (
    "latents",
    "peers",
    "start",
    "cold",
    "images",
    "video",
    "scenes",
    "packs",
    "waiting",
    "processes",
    "device",
    "writing",
    "changes",
    "edits",
    "browse",
    "conversion",
    "export",
    "growth",
    "mixing",
    "memory",
    "storage",
    "index",
    "scale",
    "encode",
)

HEADLINES = {
    "latents": ("8 KB latents, against a bare `preadv`",),
    "peers": tuple(
        f"{work}, against {rival}"
        for work in ("8 KB latents", "410 KB samples")
        for rival in ("litdata", "webdataset")
    ),
    "cold": ("410 KB samples, cold page cache, against a plain sequential read",),
    "images": (
        "500×375 JPEG to a 256 crop, against webdataset with Pillow",
        "500×375 JPEG stored as pixels, against webdataset with Pillow on the JPEGs",
        "1536×1024 JPEG to a 256 crop, against webdataset with Pillow and `Image.draft`",
        "1536×1024 JPEG, PSNR on 24 photographs",
    ),
    "video": ("Clips of 17 frames, against a bare PyAV loop",),
    "scenes": ("Finding the shots of a 1920×1080 video, time against decoding it once",),
    "waiting": ("Time waiting for 410 KB samples, batch 32",),
    "processes": ("500×375 JPEG, gain from processes",),
    "changes": ("An update of 100,000 JPEGs with nothing changed",),
    "edits": (
        "One edit with its update, 100,000 samples from a folder",
        "Reading 100,000 samples after 1,000 single edits",
    ),
    "browse": (
        "`browse` on 1,000,000 samples, the first grid",
        "`browse` on 1,000,000 samples, a word search",
        "`browse` on 1,000,000 samples, a saved edit",
        "`browse` on 1,000,000 samples, the server's peak memory",
    ),
    "conversion": ("A folder of 12,000 JPEGs, each checked",),
    "export": ("Exporting 3,000 captioned photographs, against `cp -r`",),
    "scale": (
        "1,000,000,000 samples, latent buckets, time to a batch",
        "1,000,000,000 samples, latent buckets, peak memory with torch",
    ),
    "encode": ("Encoding 64 captioned images on CPU", "Encoding captions of mixed lengths"),
}
"""By section, the rows that the summary in docs/benchmarks.md shows beside the missed targets."""
