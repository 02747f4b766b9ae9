"""Assembles a reply as it arrives from a stream, a whole body or a command, and reads loosely typed JSON."""

from collections.abc import Callable
from typing import Literal

from kernelkiln.records import Model, Prompt, Reply

# Finish reasons. The last three are kernelkiln's own, and mark a reply as cut off just as LENGTH does.
STOP, LENGTH, FILTERED, REFUSAL = "stop", "length", "content_filter", "refusal"
TIME_LIMIT, SIZE_LIMIT, UNSTATED = "at reply_minutes", "at the size limit", "no finish reason"
# About a million tokens, which is more than any model writes unless it repeats itself.
MAX_REPLY_CHARACTERS = 4_000_000

ReplySource = Literal["endpoint", "command", "batch"]
ReplyPart = Literal["text", "reasoning", "refusal"]
OnProgress = Callable[[int], None]
"""A callback that gets the number of characters of a reply received so far."""


class OverLimit(Exception):
    """A reply has taken too long or grown too large. The part received becomes the reply, marked as cut off."""

    def __init__(self, finish_reason: str) -> None:
        super().__init__(finish_reason)
        self.finish_reason = finish_reason


class PartialReply:
    """Collects a reply's text, reasoning and token counts, and raises OverLimit at MAX_REPLY_CHARACTERS."""

    def __init__(self, source: ReplySource, on_progress: OnProgress = lambda _: None) -> None:
        self._source, self._on_progress = source, on_progress
        self._parts: dict[ReplyPart, list[str]] = {"text": [], "reasoning": [], "refusal": []}
        self._counts: dict[str, int | None] = {}
        self.characters = 0
        self.model = ""
        self.finish_reason: str | None = None
        self.has_begun = False
        """The server has started on the reply, and so may bill for it."""

    def add(self, part: ReplyPart, piece: str) -> None:
        if piece:
            self._parts[part].append(kept := piece[: MAX_REPLY_CHARACTERS - self.characters])
            self.characters, self.has_begun = self.characters + len(kept), True
            self._on_progress(self.characters)
            if len(kept) < len(piece):
                raise OverLimit(SIZE_LIMIT)

    def replace(self, part: ReplyPart, whole: str) -> None:
        """Sets a part to its whole text. If `whole` is empty, what was streamed stays."""
        if whole:
            self.characters -= sum(map(len, self._parts[part]))
            self._parts[part] = []
            self.add(part, whole)

    def note_usage(self, usage: object, prompt_name: str, reply_name: str) -> None:
        """Records token counts, which the two APIs name differently. If a stream repeats them, the last ones hold."""
        names = (prompt_name, reply_name, "total")
        inputs, outputs, total = (count_of(field(usage, f"{name}_tokens")) for name in names)
        if not (inputs or outputs):  # no prompt is empty, so the server does not count, or not in this event
            return
        if inputs and total:
            outputs = max(outputs or 0, total - inputs)  # some leave reasoning out of the completion
        self.has_begun = True
        self._counts = {
            "prompt_tokens": inputs or None,
            "completion_tokens": outputs,
            "cached_tokens": count_of(field(usage, f"{prompt_name}_tokens_details", "cached_tokens")),
            "cache_write_tokens": count_of(field(usage, f"{prompt_name}_tokens_details", "cache_write_tokens")),
            "reasoning_tokens": count_of(field(usage, f"{reply_name}_tokens_details", "reasoning_tokens")),
        }

    def as_reply(self, finish_reason: str | None = None) -> Reply:
        """Builds the Reply from what has arrived. A given `finish_reason` replaces the server's."""
        text, reasoning, refusal = (storable("".join(pieces)) for pieces in self._parts.values())
        reason = finish_reason or (REFUSAL if refusal else self.finish_reason)
        return Reply(
            text=text or refusal,
            source=self._source,
            model=storable(self.model) or None,
            reasoning=reasoning or None,
            finish_reason=storable(reason) if reason else None,
        ).model_copy(update=self._counts)


def annotate(reply: Reply, prompt: Prompt, model: Model, temperature: float | None) -> Reply:
    """Adds to a reply its cost, its temperature and the number of tries that broke off before it."""
    cost = model.prices.of_reply(reply) if model.prices else None
    return reply.model_copy(update={"cost": cost, "temperature": temperature, "broken_tries": prompt.broken_tries})


def field(value: object, *path: str) -> object:
    """Looks up a path of keys in a server's JSON, of which any level may be missing, null or of another type."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def entries(value: object) -> list[object]:
    return value if isinstance(value, list) else []


def text_of(value: object) -> str:
    return value if isinstance(value, str) else ""


def count_of(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**53 else None


def storable(text: str) -> str:
    """Joins surrogate pairs, which a stream may send apart, and replaces lone surrogates, which UTF-8 cannot hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass").encode(errors="replace").decode()
