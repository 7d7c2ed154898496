"""One file a section. Each has `measure(run)`, which yields rows."""

SECTIONS = (
    "latents",
    "peers",
    "start",
    "cold",
    "images",
    "video",
    "packs",
    "waiting",
    "processes",
    "device",
    "writing",
    "release",
    "changes",
    "conversion",
    "growth",
    "mixing",
    "memory",
    "storage",
    "scale",
    "encode",
)
