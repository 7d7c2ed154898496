"""The options of `caption`."""

import numbers
from dataclasses import dataclass

from wdsgen.runtime.arguments import check_choice, check_int, check_positive
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option

DEFAULT_PROMPT = (
    "Write a caption of one to three plain sentences: the subject, what it does, the setting and the style. "
    "Describe only what is visible. Answer with the caption alone."
)


@dataclass
class CaptionOptions:
    endpoint: str | None = option(
        None,
        "The address of an OpenAI-style server, such as http://127.0.0.1:8080/v1. "
        "If it needs a key, set WDSGEN_API_KEY in the environment.",
        affects="nothing",
    )
    model: str | None = option(None, "The name under which the server offers its vision model.")
    prompt: str = option(
        DEFAULT_PROMPT,
        "What the model is asked. {caption}, {name}, {folder}, {class} and any {key} of the metadata "
        "are filled in for each sample.",
    )
    trigger: str | None = option(None, "A word to put at the start of each caption, unless it is there.")
    existing: str = option(
        "skip", "What to do with a sample that has a caption: skip it, replace the caption, or append to it."
    )
    max_tokens: int = option(
        1024, "The most tokens in an answer, with the model's thinking. An answer that is cut is not stored."
    )
    temperature: float = option(0.2, "How freely the model chooses its words, from 0 to 2.")
    frames: int = option(4, "How many evenly spaced frames of a video are sent.")
    image_size: int = option(768, "Pictures and frames are sent with a longest side of at most this.")
    concurrency: int = option(4, "How many requests run at once.", affects="nothing")
    timeout: float = option(
        300.0, "The seconds to wait for an answer before asking again.", affects="nothing"
    )

    def __post_init__(self) -> None:
        for name in ("endpoint", "model", "trigger"):
            value = getattr(self, name)
            if value is not None and not isinstance(value, str):
                raise WdsgenError(f"{name} must be text, not {type(value).__name__}.")
            setattr(self, name, (value or "").strip() or None)
        if not isinstance(self.prompt, str) or not self.prompt.strip():
            raise WdsgenError(f"prompt must be text that tells the model what to write, not {self.prompt!r}.")
        self.existing = check_choice("existing", self.existing, ("skip", "replace", "append"))
        for name in ("max_tokens", "frames", "image_size", "concurrency"):
            setattr(self, name, check_int(name, getattr(self, name)))
        is_number = isinstance(self.temperature, numbers.Real) and not isinstance(self.temperature, bool)
        if not is_number or not 0 <= self.temperature <= 2:
            raise WdsgenError(f"temperature must be a number from 0 to 2, not {self.temperature!r}.")
        self.temperature = float(self.temperature)
        self.timeout = check_positive("timeout", self.timeout)
