"""Making users' text safe to print or draw."""

import re

# Control characters, marks that reorder or break a line, and the surrogates of file names that are not UTF-8.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text as one line, with an escape for each character that a terminal would act on or cannot show."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1].replace("\\udc", "\\x"), text)
