"""One file a section. Each has `measure(run)`, which yields rows."""

SECTIONS = (
    "latents",
    "peers",
    "writing",
    "images",
    "waiting",
    "conversion",
    "mixing",
    "memory",
    "storage",
    "scale",
    "encode",
)
