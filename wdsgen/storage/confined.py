"""A folder that no name can lead out of. A set is data from anyone, and so are the names and links in it."""

import os
import re

from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location, Options, Url

_LEADS_OUT = re.compile(r"^/|(?:^|/)\.\.(?:/|$)|\0|://")
_HUB_SNAPSHOT = re.compile(r"(.*/(?:datasets|models|spaces)--[^/]+)/snapshots/[0-9a-f]+(?:/|$)")


class OutsideError(WdsgenError):
    """A name or a link leads out of a set's folder."""


class Confined(Location):
    """A set's folder, or a place in it. `/` refuses a name that leads elsewhere, also through a link.

    The folder itself may be a link.
    """

    def __init__(self, url: Url | Location, options: Options = None) -> None:
        super().__init__(url, options)
        self._top = self.url

    def __truediv__(self, name: str) -> Location:
        place = self.through_links(name)
        if self.is_local:
            self._refuse_links(name)
        return self.at(place.url)

    def through_links(self, name: str) -> Location:
        """A file in the folder that may be a link to anywhere, as an indexed tar may. Only read it."""
        # In a URL, "::" starts another link of an fsspec chain, which may be any address.
        if _LEADS_OUT.search(name) or ("::" in name and not self.is_local):
            raise OutsideError(
                f"{super().at(self._top)} names the file {name[:200]!r}, which is outside its folder. "
                "wdsgen writes no such name, so the set was altered. Get it from a source that you trust."
            )
        return super().at(super().__truediv__(name).url)

    def _refuse_links(self, name: str) -> None:
        path = self.url.rstrip("/")
        for part in name.split("/"):
            path = f"{path}/{part}"
            if os.path.islink(path) and not self._holds(os.path.realpath(path)):
                raise OutsideError(
                    f"{super().at(path)} is a link that leads out of the set's folder. "
                    "Remove it or, if you trust it, put a copy of its target in its place, as `cp -rL` does."
                )

    def _holds(self, target: str) -> bool:
        top = os.path.realpath(self._top)
        if os.path.commonpath([top, target]) == top:
            return True
        # Each file of a download from the Hugging Face Hub is a link into that repository's own blobs.
        snapshot = _HUB_SNAPSHOT.match(top)
        return snapshot is not None and os.path.dirname(target) == f"{snapshot[1]}/blobs"

    def at(self, url: str) -> "Confined":
        other = object.__new__(Confined)
        vars(other).update(vars(self), url=url)
        return other
