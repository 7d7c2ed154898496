"""One file a section. Each has `measure(run)`, which yields rows."""

SECTIONS = (
    "latents",
    "release",
    "changes",
    "peers",
    "writing",
    "images",
    "waiting",
    "device",
    "conversion",
    "mixing",
    "memory",
    "storage",
    "scale",
    "encode",
)
