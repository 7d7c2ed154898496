"""From a chat completion to the text of a caption."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from wdsgen.runtime.printable import printable

_FINISHED = (None, "", "stop", "eos", "eos_token", "end_turn", "stop_sequence")
_THOUGHT_TAG = "(?:think|thinking|thought|reasoning|seed:think)"
_THINKING_STARTS = re.compile(
    rf"<{_THOUGHT_TAG}>|\[THINK\]|◁think▷|<\|channel>|<\|channel\|>analysis", re.IGNORECASE
)
_THINKING_ENDS = re.compile(
    rf"</{_THOUGHT_TAG}>|\[/THINK\]|◁/think▷|<channel\|>|<\|channel\|>final<\|message\|>", re.IGNORECASE
)
_WRAPPING = re.compile(r"</?answer>|<\|\w+\|>|<end_of_(?:turn|utterance)>")
_NOT_TEXT = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class Refusal(NamedTuple):
    """One sample gets no caption. The others may."""

    cause: str


def answer_in(completion: Mapping[str, Any], max_tokens: int) -> str | Refusal:
    """The model's whole answer, without its thinking."""
    choice = completion["choices"][0]
    message, reason = choice.get("message") or {}, choice.get("finish_reason")
    # Some servers say "stop" even when the limit has ended the answer.
    tokens = (completion.get("usage") or {}).get("completion_tokens") or 0
    if reason in ("length", "max_tokens") or tokens == max_tokens:
        return Refusal(
            f"the answer was cut. Raise --max-tokens from {max_tokens:,} or the server's context size, "
            "or ask for a shorter caption"
        )
    if reason == "content_filter" or message.get("refusal"):
        return Refusal("the server's content filter withheld the answer")
    if reason not in _FINISHED:
        return Refusal(f"the server ended the answer early, for the reason '{printable(str(reason)[:60])}'")
    content = _text_of(message.get("content"))
    if answer := _without_thinking(content):
        return answer
    if _THINKING_STARTS.search(content) or message.get("reasoning") or message.get("reasoning_content"):
        return Refusal("the model only thought, and gave no answer. Turn its thinking off in the server")
    return Refusal("the answer is empty")


def _text_of(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return content or ""


def _without_thinking(content: str) -> str:
    # A chat template may open the thinking in the prompt, so that the content has only the closing tag.
    first, *rest = _THINKING_ENDS.split(content)
    if rest and not _THINKING_STARTS.search(first):
        first = ""
    spoken = "".join(_THINKING_STARTS.split(piece)[0] for piece in [first, *rest])
    return _NOT_TEXT.sub("", _WRAPPING.sub("", spoken)).strip()


def final_caption(answer: str, earlier: str, trigger: str | None) -> str | Refusal:
    """The trigger, then the `earlier` caption that is appended to, then the answer."""
    earlier = earlier.strip()
    if not trigger:
        return _joined(earlier, answer)
    leading = re.compile(rf"{re.escape(trigger)}(?![\w-])", re.IGNORECASE)
    rest = answer
    if found := leading.match(answer):
        rest = answer[found.end() :].lstrip(" \n,.:;")
    if not rest:
        return Refusal("the answer is only the trigger word")
    caption = _joined(earlier, rest) if earlier else answer
    if found := leading.match(caption):
        return trigger + caption[found.end() :]
    return _joined(trigger, caption)


def _joined(first: str, second: str) -> str:
    if not first:
        return second
    separator = " " if first.endswith(tuple(".,;:!?。")) else ", "
    return first + separator + second
