"""Where the assistant's replies lie in a rendered conversation.

No reply is searched for, since its words may also stand elsewhere. The conversation is rendered
again with a mark in its place, and what the two texts share is the template's and the others'.
"""

import copy
import itertools
import re
from collections.abc import Iterator
from typing import Any

from towerfeed.datasets.text.chat_messages import Message

Span = tuple[int, int]

_PRIVATE = range(0xF0000, 0x10FFFE)  # No filter trims these characters, or changes their case.
_REMEDY = (
    "In tokenizer.chat_template, write each reply and its end token between {% generation %} and "
    "{% endgeneration %}."
)
_PARTS = (
    "If the template takes only text as `content`, read from_json(paths, keys=[key]), with any "
    "'tools' too, and join each message's parts in a map that gives the conversation's json.dumps."
)


class Template:
    """A tokenizer's chat template, which only transformers renders. Methods raise ValueError.

    Attributes:
        ends: What may follow a reply, up to and with its end token.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._tools = tokenizer, list[Any]()
        added = tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} | {tokenizer.eos_token}
        longest_first = sorted(filter(None, special), key=len, reverse=True)
        self._special = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        try:
            self._learn([])
        except ValueError:
            self._learn([{"role": "system", "content": "Be brief."}])

    def _learn(self, lead: list[Message]) -> None:
        """From a conversation of marks, how replies open and end."""
        marks = list(map(chr, _PRIVATE[:4]))
        roles = zip(itertools.cycle(["user", "assistant"]), marks)
        turns = [{"role": role, "content": mark} for role, mark in roles]
        prompt = self.render([*lead, turns[0]], add_generation_prompt=True)
        asked, answered, twice = (self.render(lead + turns[:count]) for count in (1, 2, 4))
        before, found, after = answered.partition(marks[1])
        if not found:
            raise ValueError("finds that the chat template leaves replies out. Set another one.")
        between = twice.partition(marks[1])[2].partition(marks[2])[0]
        last, inner = self._first_token(after), self._first_token(between)
        eos, header = self._tokenizer.eos_token, before.rpartition(marks[0])[2]
        # The token after a reply may instead open the next turn.
        if not (between.startswith(last) or last.strip() == eos or last.strip() not in header):
            last = ""
        if last and between.startswith(last):
            inner = last
        elif inner.strip() != eos and inner != self._first_token(asked.rpartition(marks[0])[2]):
            word = self._first_token(self._special.split(after)[0])  # an end that is not special
            inner = word if last and between.startswith(word) else ""
        self.ends = sorted({last, inner}, key=len, reverse=True)
        # What it writes between the prompt and a plain reply, such as an empty thought.
        opens = prompt != asked and before.startswith(prompt)
        self._header = prompt.rpartition(marks[0])[2].removeprefix(asked.rpartition(marks[0])[2])
        self._opening = before[len(prompt) :] if opens else ""

    def _first_token(self, text: str) -> str:
        """`text` up to and with its first special token, or without one, its first word."""
        found = self._special.search(text) or re.search(r"\S+", text)
        return text[: found.end()] if found else ""

    def with_tools(self, tools: list[Any] | None) -> "Template":
        other = copy.copy(self)
        other._tools = tools or []
        return other

    def render(self, messages: list[Message], **options: bool) -> str:
        lists = [m["content"] for m in messages if isinstance(m.get("content"), list)]
        parts = [own for own in lists if own and isinstance(own[0], dict)]
        try:
            text = self._tokenizer.apply_chat_template(
                messages, tools=self._tools or None, tokenize=False, **options
            )
        except ImportError:
            raise
        except Exception as error:  # A template may raise anything.
            remedy = _PARTS if lists else "Mend such conversations, or filter them out."
            raise ValueError(f"finds that the chat template raises {error!r}. {remedy}") from error
        if any(str(own) in text for own in parts):
            raise ValueError(f"finds that the chat template prints a list of parts. {_PARTS}")
        return text

    def replies(self, messages: list[Message], text: str) -> list[Span]:
        """The start and stop of each reply in `text`, their rendering, with its end token."""
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        mark = next(mark for mark in map(chr, _PRIVATE) if mark not in text)
        if (spans := self._verbatim(messages, turns, text, mark)) is None:
            spans = [span for at in turns for span in self._rewritten(messages, at, text, mark)]
        if any(a[1] > b[0] for a, b in itertools.pairwise(sorted(spans))):
            raise ValueError(f"cannot tell the assistant's replies apart. {_REMEDY}")
        return spans

    def _verbatim(
        self, messages: list[Message], turns: list[int], text: str, mark: str
    ) -> list[Span] | None:
        """From one more rendering, if the template writes all replies as they are, or trimmed."""
        said = [messages[at].get("content") for at in turns]
        if not all(isinstance(each, str) for each in said):
            return None
        rest = self._marked(messages, turns, mark).split(mark)
        if len(rest) != len(turns) + 1:
            return None
        for trim in (str, str.strip):
            pairs = zip(map(trim, said), rest[1:], strict=True)  # type: ignore[arg-type]
            pieces = [rest[0], *itertools.chain.from_iterable(pairs)]
            if "".join(pieces) == text:
                edges = list(itertools.accumulate(map(len, pieces)))
                stops = [at + len(self._end(pieces[2 * n + 2])) for n, at in enumerate(edges[1::2])]
                return list(zip(edges[:-1:2], stops, strict=True))
        return None

    def _rewritten(self, messages: list[Message], at: int, text: str, mark: str) -> Iterator[Span]:
        """One reply, whatever was made of it. Nothing if the template leaves it out."""
        marked = self._marked(messages, [at], mark)
        if marked == text:
            return
        before, *others = marked.split(mark)
        if len(others) == 1:
            if not text.startswith(before) and before.endswith(self._header + self._opening):
                before = before.removesuffix(self._opening)
            end = self._end(others[0])
            after = others[0][len(end) :]
            start, stop = len(before), len(text) - len(after)
            if (
                text.startswith(before)
                and text.endswith(after)
                and start + len(end.strip()) <= stop
            ):
                tokens = self._special.finditer(text, start, stop)  # A call may end in its own.
                if text.endswith(end, start, stop) or any(t.end() == stop for t in tokens):
                    yield start, stop
                    return
        if len(messages) == 1 or self.render(messages[:at] + messages[at + 1 :]) != text:
            raise ValueError(f"cannot tell where the chat template puts message {at}. {_REMEDY}")

    def _end(self, after: str) -> str:
        for end in self.ends:
            if after.startswith(end):
                return end
        raise ValueError(
            f"finds {after[:40]!r} after a reply, where the chat template's end token "
            f"{self.ends[0]!r} should be. {_REMEDY}"
        )

    def _marked(self, messages: list[Message], turns: list[int], mark: str) -> str:
        """Thoughts and calls of tools are part of a reply. A speaker's name is in its header."""
        marked = list(messages)
        for at in turns:
            kept = {name: value for name, value in messages[at].items() if name in ("role", "name")}
            marked[at] = kept | {"content": mark}
        try:
            return self.render(marked)
        except ValueError:  # as when a tool's result no longer follows a call
            raise ValueError(
                f"cannot tell where the chat template puts replies. {_REMEDY}"
            ) from None
