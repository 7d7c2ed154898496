"""Adding, removing and replacing words in captions."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Literal

from wdsgen.runtime.errors import WdsgenError

Match = Literal["words", "tags", "anywhere"]
"""Text is found in any letter case: as whole words, as all that lies between two commas, or anywhere."""
Rewrite = Callable[[str], str]

_FOUND = {
    "words": r"(?<!\w){}(?!\w)",
    "tags": r"(?:^|(?<=,))(?P<before>\s*+){}(?=\s*(?:,|$))",
    "anywhere": "{}",
}


def _literal(text: str) -> str:
    if not text.strip():
        raise WdsgenError("Type the words first.")
    return re.escape(text.strip())


def adding(text: str, match: Match, at_start: bool) -> Rewrite:
    """Adds the text as a tag, unless the caption has it."""
    pattern, text = re.compile(_FOUND[match].format(_literal(text)), re.IGNORECASE), text.strip()

    def rewrite(caption: str) -> str:
        if pattern.search(caption):
            return caption
        if not caption.strip():
            return text
        first, second = (text, caption.lstrip()) if at_start else (caption.rstrip(), text)
        return f"{first}{' ' if first[-1] in ',.!?:' else ', '}{second}"

    return rewrite


def replacing(text: str, match: Match, replacement: str) -> Rewrite:
    if not replacement.strip():
        raise WdsgenError("Type the words to put in their place. To take words out, choose Remove.")
    pattern = re.compile(_FOUND[match].format(_literal(text)), re.IGNORECASE)
    return lambda caption: pattern.sub(
        lambda found: found.groupdict().get("before", "") + replacement.strip(), caption
    )


def removing(text: str, match: Match) -> Rewrite:
    """Removes the text, and the space or comma that this leaves over."""
    words = _literal(text)
    run = words if match == "tags" else f"{words}(?: +{words})*"
    pattern = re.compile(_FOUND[match].replace("?P<before>", "?:").format(run), re.IGNORECASE)
    return lambda caption: reduce(_closed, pattern.split(caption))


def _closed(left: str, right: str) -> str:
    """The text on both sides of a gap, joined."""
    start, end = left.rstrip(" "), right.lstrip(" ")
    if not start:
        return end.removeprefix(",").lstrip(" ")
    if not end or end[0] in ",.;:!?)":
        return start.removesuffix(",") + end
    has_space = (start, end) != (left, right) and start[-1] not in "(\n" and end[0] != "\n"
    return f"{start} {end}" if has_space else start + end
