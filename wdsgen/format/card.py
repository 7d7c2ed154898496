"""The dataset card of a repository on the Hugging Face Hub, which tells its viewer where the tars are.

Each set in the repository has a section of the text and an entry in `configs`. A checksum of the two shows
whether the user has changed them. All else in the card is the user's.
"""

import glob
import json
import re
from typing import Any

from xxhash import xxh3_64_hexdigest

from wdsgen.format.manifest import Manifest
from wdsgen.runtime.errors import MissingError, warn
from wdsgen.storage.location import Location

CARD = "README.md"
REPOSITORY_FILES = (CARD, ".gitattributes", ".gitignore", "LICENSE")
"""What a repository can hold before it has any data."""

_FRONT = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*(?:\r?\n|\Z)", re.DOTALL | re.MULTILINE)
_SECTION = re.compile(r"<!-- wdsgen (\w+) (\w+) -->\n(.*?)<!-- end of wdsgen -->\n?", re.DOTALL)
_STUB_KEYS = {"license", "license_name", "license_link"}
"""The Hub's form for a new repository writes a card with these and no text."""


def write_card(root: Location, manifest: Manifest) -> None:
    """Describe this version in its repository's card, unless the user has written that."""
    repository = root.repository
    if not repository or not repository.url.startswith("hf://datasets/") or manifest.foreign:
        return
    try:
        old = (repository / CARD).read()
    except MissingError:
        old = b""
    folder = root.name_within(repository) or ""
    config = _config(root, manifest, folder)
    new = _updated(old, folder, config, _section(manifest, folder))
    if new is not None and new != old:
        (repository / CARD).write(new)
    elif new is None and not all(split.is_flat for split in manifest.splits.values()):
        warn(
            f"The Hub's viewer and load_dataset do not see the latest removals and edits in {root}, and "
            f"{CARD} is yours, so it does not say so. Run `wdsgen compact` to bring the tars up to date."
        )


def _updated(card: bytes, folder: str, config: dict[str, Any], section: str) -> bytes | None:
    """The card with this set's section and entry, or None if it is the user's."""
    import yaml

    try:
        text = card.decode().replace("\r\n", "\n")
        front = _FRONT.match(text)
        metadata = (yaml.safe_load(front[1]) if front else None) or {}
        configs = {one["config_name"]: one for one in metadata.get("configs", [])}
    except (ValueError, yaml.YAMLError, AttributeError, KeyError, TypeError):
        return None
    body = text[front.end() :] if front else text
    name, key = config["config_name"], _checksum(folder)
    sections = {match[1]: match for match in _SECTION.finditer(body)}
    config = config if config["data_files"] else {}
    marked = f"<!-- wdsgen {key} {_checksum(section, config)} -->\n{section}<!-- end of wdsgen -->\n"
    if own := sections.get(key):
        if own[2] != _checksum(own[3], configs.get(name, {})):
            return None
        body = body[: own.start()] + marked + body[own.end() :]
    elif name not in configs and (sections or (not body.strip() and metadata.keys() <= _STUB_KEYS)):
        body = f"{body.rstrip()}\n\n{marked}" if sections else f"\n{marked}"
    else:
        return None
    metadata["configs"] = [one for one in (configs | {name: config}).values() if one]
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False)}---\n{body}".encode()


def _config(root: Location, manifest: Manifest, folder: str) -> dict[str, Any]:
    prefix = f"{glob.escape(folder)}/" if folder else ""
    files = [
        {"split": shown, "path": f"{prefix}{name}/*.tar"}
        for name, shown in _split_names(manifest).items()
        if any(
            not shard.is_hidden
            for one in manifest.splits[name].lists
            for fragment in one.read(root)
            for shard in fragment.shards
        )
    ]
    return {"config_name": _config_name(folder), "data_files": files}


def _config_name(folder: str) -> str:
    return re.sub(r"[^\w.-]", "-", folder) or "default"


def _split_names(manifest: Manifest) -> dict[str, str]:
    """Each split's name for `datasets`, which allows no hyphen and keeps "all" for itself."""
    names: dict[str, str] = {}
    for name in manifest.splits:
        shown = name.replace("-", "_")
        while (
            shown.lower() == "all" or shown in names.values() or (shown != name and shown in manifest.splits)
        ):
            shown += "_"
        names[name] = shown
    return names


def _section(manifest: Manifest, folder: str) -> str:
    lines = [
        f"## {_as_text(folder) or 'Contents'}",
        "",
        f"Version {manifest.version} of a set of WebDataset tars, written by wdsgen.",
        "",
        "| split | samples | size | fields |",
        "|---|--:|--:|---|",
    ]
    for name, split in manifest.splits.items():
        fields = ", ".join(_as_text(one.key) for one in split.fields)
        lines.append(f"| {_as_text(name)} | {split.samples:,} | {split.size / 1e6:,.1f} MB | {fields} |")
    if stale := [_as_text(name) for name, split in manifest.splits.items() if not split.is_flat]:
        lines += [
            "",
            f"**The viewer and `load_dataset` show an earlier state of {', '.join(stale)}.** Those tars can "
            "hold removed samples, and lack later edits, until `wdsgen compact` is run. wdsgen itself reads "
            "the current samples.",
        ]
    return "\n".join([*lines, "", ""])


def _as_text(text: str) -> str:
    """The text, with nothing left that Markdown or HTML would act on."""
    return re.sub(r"[^\w -]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"&#{ord(match[0])};", text)


def _checksum(*values: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(values, sort_keys=True, default=str).encode())
