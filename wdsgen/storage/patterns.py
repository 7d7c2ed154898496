"""Brace patterns and wildcards."""

import os

from braceexpand import UnbalancedBracesError, braceexpand

from wdsgen.runtime.errors import MissingError
from wdsgen.storage import urls
from wdsgen.storage.location import Location, Options, Url


def expand(pattern: Url, options: Options = None) -> list[Location]:
    """The locations that a pattern names. A path that exists is taken literally."""
    whole = Location(pattern, options)
    if not set("{*?[") & set(urls.split(whole.url)[1]) or _exists(whole):
        return [whole]
    try:
        names = list(braceexpand(whole.url, escape=False))
    except UnbalancedBracesError:
        names = [whole.url]
    found: list[Location] = []
    for location in (Location(name, options) for name in names):
        is_literal = not set("*?[") & set(urls.split(location.url)[1]) or _exists(location)
        matches = [location] if is_literal else location.glob()
        if not matches:
            raise MissingError(f"Nothing matches {location}. Check the pattern.")
        found += matches
    return found


def _exists(location: Location) -> bool:
    if location.is_local:
        return os.path.exists(location.url)
    return not urls.is_http(location.url) and bool(location.entry() or location.files())
