"""Writes the generated part of docs/api.md and docs/cli.md.

python -m tools.reference
"""

from tools.reference.pages import DOCS, GENERATED, current_text

for name in GENERATED:
    (DOCS / name).write_text(current_text(name), encoding="utf-8")
