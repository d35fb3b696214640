"""One chat template: rendering a chat with it, and finding a turn in the text."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from sweeper.data.files import Location
from sweeper.data.messages import PARTS, Message
from sweeper.data.rows import Chat
from sweeper.errors import BadInput

MARKER = "\ue000answer\ue000"  # private-use characters, which no template treats specially
OPENING_CHARACTERS = 64  # the most that a template puts between its generation prompt and an answer

Span = tuple[int, int]


@dataclass
class Template:
    source: str
    tokenizer: Any

    @cached_property
    def marks_answers(self) -> bool:
        return bool(re.search(r"\{%-?\s*generation\s*-?%\}", self.source))

    def render(self, row: Chat, generating: bool = False) -> tuple[str, list[Span]]:
        """Return the text, and the spans that the template itself marks as answers."""
        # `apply_chat_template` calls this too, but gives the spans only for a text that it has tokenised whole.
        from transformers.utils.chat_template_utils import render_jinja_template

        messages = [message | {"content": message.get(PARTS, message["content"])} for message in row.messages]
        keywords = self.tokenizer.special_tokens_map | {"tools": row.tools or None} | row.keywords
        keywords |= {"chat_template": self.source, "return_assistant_tokens_mask": self.marks_answers}
        try:
            texts, spans = render_jinja_template([messages], **keywords | {"add_generation_prompt": generating})
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            raise row.where.error(f"the model's chat template refuses these messages: {error}") from None
        return texts[0], spans[0] if self.marks_answers else []

    def locate(self, row: Chat, text: str, index: int) -> Span | None:
        """Find an assistant's turn in the text, with the token that closes it.

        Templates rewrite earlier turns, so a shorter chat is not a prefix of this one. Swapping the turn for a marker
        shows where it starts and ends. What follows from its tool calls goes with it, as templates refuse that alone.
        """
        messages = row.messages
        if messages[index]["role"] != "assistant":
            return None
        calls = "tool_calls" in messages[index]
        rest = index + 1
        while calls and rest < len(messages) and messages[rest]["role"] in ("tool", "assistant"):
            rest += 1
        swapped = [*messages[:index], {"role": "assistant", "content": MARKER}, *messages[rest:]]
        before, found, after = self.render(replace(row, messages=swapped))[0].partition(MARKER)
        if not found:
            return None
        start = common_length(text, before)
        if not (calls and (end := self._end_of_calls(row, text, index, start))):
            end = max(start, len(text) - common_length(text[::-1], after[::-1]))
            end += self._closing_length(text[end:])
        return self._after_generation_prompt(text, start), end

    def _after_generation_prompt(self, text: str, start: int) -> int:
        """Move an answer's start back over what the model has to write before it, such as the name of a channel."""
        prompt = self._generation_prompt
        found = text.rfind(prompt, max(0, start - len(prompt) - OPENING_CHARACTERS), start)
        return start if found < 0 else found + len(prompt)

    @cached_property
    def _generation_prompt(self) -> str:
        question = Chat(Location("a question", 1), [{"role": "user", "content": "?"}])
        try:
            plain, generating = (self.render(question, generating)[0] for generating in (False, True))
        except BadInput:  # it insists on other turns
            return ""
        return generating[common_length(plain, generating) :]

    def _end_of_calls(self, row: Chat, text: str, index: int, start: int) -> int | None:
        """From its last call's name on, a turn reads as in a chat that stops after it. Return where the two part."""

        def from_name(messages: list[Message], whole: str) -> str:
            *earlier, last = messages[index]["tool_calls"]
            calls = [*earlier, last | {"function": last["function"] | {"name": MARKER}}]
            marked = [*messages[:index], messages[index] | {"tool_calls": calls}, *messages[index + 1 :]]
            before, found, _ = self.render(replace(row, messages=marked))[0].partition(MARKER)
            return whole[len(before) if found else start :]

        stopped = row.messages[: index + 1]
        tail = from_name(row.messages, text)
        short = from_name(stopped, self.render(replace(row, messages=stopped))[0]).rstrip()
        shared = common_length(tail, short)
        if not shared:
            return None
        # Different special tokens start alike, so the common text can end inside one.
        starts = (tail.find(token, max(0, shared - len(token) + 1), shared + len(token)) for token in self._specials)
        return len(text) - len(tail) + min([shared, *(each for each in starts if each >= 0)])

    def _closing_length(self, rest: str) -> int:
        """The length of the special token that closes an answer. It is labelled, so that the model learns to stop."""
        stripped = rest.lstrip()
        eos = self.tokenizer.eos_token
        closers = [token for token in self._specials if rest.startswith(token) or token == eos]
        lengths = [len(closer) for closer in closers if stripped.startswith(closer)]
        return len(rest) - len(stripped) + max(lengths) if lengths else 0

    @cached_property
    def _specials(self) -> list[str]:
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]


def common_length(a: Sequence[Any], b: Sequence[Any]) -> int:
    """The length of the prefix that two texts, or two lists, share."""
    return bisect_left(range(min(len(a), len(b))), True, key=lambda index: a[: index + 1] != b[: index + 1])
