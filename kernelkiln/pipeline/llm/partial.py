"""A reply while it arrives, from a stream, a whole body or a command's output."""

from collections.abc import Callable
from typing import Literal

from kernelkiln.pipeline.llm.bodies import count_of, field, storable
from kernelkiln.records import Model, Prompt, Reply

# Finish reasons. The last three are kernelkiln's own, and mark a reply as cut off just as LENGTH does.
STOP, LENGTH, FILTERED, REFUSAL = "stop", "length", "content_filter", "refusal"
TIME_LIMIT, SIZE_LIMIT, UNSTATED = "at reply_minutes", "at the size limit", "no finish reason"
# About a million tokens, which is more than any model writes unless it repeats itself.
MAX_REPLY_CHARACTERS = 4_000_000

ReplyChunk = Literal["text", "reasoning", "refusal"]
Arrived = Callable[[int], None]
"""Is told how many characters of a reply have come."""


class OverLimit(Exception):
    """A reply has taken too long or grown too large. What has come is the attempt's reply, marked as cut off."""

    def __init__(self, finish_reason: str) -> None:
        super().__init__(finish_reason)
        self.finish_reason = finish_reason


class PartialReply:
    def __init__(self, source: Literal["endpoint", "command", "batch"], arrived: Arrived = lambda _: None) -> None:
        self._source, self._arrived = source, arrived
        self._parts: dict[ReplyChunk, list[str]] = {"text": [], "reasoning": [], "refusal": []}
        self._counts: dict[str, int | None] = {}
        self.characters = 0
        self.model = ""
        self.finish_reason: str | None = None
        self.has_begun = False
        """The server has started on the reply, and so may bill for it."""

    def add(self, part: ReplyChunk, piece: str) -> None:
        if piece:
            self._parts[part].append(kept := piece[: MAX_REPLY_CHARACTERS - self.characters])
            self.characters, self.has_begun = self.characters + len(kept), True
            self._arrived(self.characters)
            if len(kept) < len(piece):
                raise OverLimit(SIZE_LIMIT)

    def replace(self, part: ReplyChunk, whole: str) -> None:
        """For a body that holds all of a part. Where it holds none, what was streamed stays."""
        if whole:
            self.characters -= sum(map(len, self._parts[part]))
            self._parts[part] = []
            self.add(part, whole)

    def note_usage(self, usage: object, sent_name: str, came_name: str) -> None:
        """The two APIs name the counts differently. A stream may send them more than once, and the last hold."""
        sent, came, total = (count_of(field(usage, f"{name}_tokens")) for name in (sent_name, came_name, "total"))
        if not (sent or came):  # no prompt is empty, so the server does not count, or not in this event
            return
        if sent and total:
            came = max(came or 0, total - sent)  # some leave reasoning out of the completion
        self.has_begun = True
        self._counts = {
            "prompt_tokens": sent or None,
            "completion_tokens": came,
            "cached_tokens": count_of(field(usage, f"{sent_name}_tokens_details", "cached_tokens")),
            "cache_write_tokens": count_of(field(usage, f"{sent_name}_tokens_details", "cache_write_tokens")),
            "reasoning_tokens": count_of(field(usage, f"{came_name}_tokens_details", "reasoning_tokens")),
        }

    def as_reply(self, finish_reason: str | None = None) -> Reply:
        """`finish_reason` replaces the server's."""
        text, reasoning, refusal = (storable("".join(pieces)) for pieces in self._parts.values())
        reason = finish_reason or (REFUSAL if refusal else self.finish_reason)
        return Reply(
            text=text or refusal,
            source=self._source,
            model=storable(self.model) or None,
            reasoning=reasoning or None,
            finish_reason=reason and storable(reason),
        ).model_copy(update=self._counts)


def as_asked(reply: Reply, prompt: Prompt, model: Model, temperature: float | None) -> Reply:
    """Adds what only the request knows."""
    cost = model.prices.of_reply(reply) if model.prices else None
    return reply.model_copy(update={"cost": cost, "temperature": temperature, "broken_tries": prompt.broken_tries})
