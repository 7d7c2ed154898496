"""A stand-in for a model that made a set and is not at hand."""

from collections.abc import Mapping
from typing import Any, NoReturn

from wdsgen.runtime.errors import WdsgenError


class Absent:
    """Takes a model's place in an update that needs no new output from it.

    Args:
        description: For `vae`, `text_encoder` or `teacher`, that entry of the manifest's `models`.
            For `model`, all of `models`.
    """

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description = dict(description)

    def __repr__(self) -> str:
        return str(self.description.get("callable") or self.description.get("name"))

    def refuse(self, role: str, option: str) -> NoReturn:
        """Say that the model in this role must run, and that the keyword `option` gives it."""
        what = "function" if "callable" in self.description and option != "model" else '"FOLDER"'
        raise WdsgenError(
            f"The set's {role.replace('_', ' ')}, {self}, has to run, and is not at hand. "
            f"Give it again, as in wdsgen.update(url, {option}={what})."
        )
