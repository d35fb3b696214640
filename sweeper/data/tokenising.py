"""From rows to examples, with the loss on the answers only."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jinja2 import TemplateError

from sweeper.data.messages import Message
from sweeper.data.rows import Chat, Completion, is_answer
from sweeper.records.examples import Example

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
MARK = "\ue000answer\ue000"  # private-use characters, which no template treats specially
CHARACTERS_A_TOKEN = 6  # a first guess, a little above English
MARGIN_TOKENS = 256  # cutting a text changes only the tokens next to the cut

Span = tuple[int, int]


def tokenise(row: Completion | Chat, tokenizer: Any, limit: int | None) -> Example:
    """The whole text is tokenised at once, as in training; its answers are then found by character.

    Of a row that is longer than `limit`, one token more is returned, which shows that it was.
    """
    text, answers = _render_chat(row, tokenizer) if isinstance(row, Chat) else _render(row, tokenizer)
    # A chat template brings its own BOS, and so may a text: a second one would be wrong.
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    add_special = isinstance(row, Completion) and not has_bos
    # A tokenizer takes hundreds of bytes a token, so a huge row is read only to well past the limit.
    reach = (limit + MARGIN_TOKENS) * CHARACTERS_A_TOKEN if limit else len(text)
    while True:
        encoded = tokenizer(text[:reach], add_special_tokens=add_special, return_offsets_mapping=True, verbose=False)
        if not limit or reach >= len(text) or len(encoded["input_ids"]) > limit + MARGIN_TOKENS:
            break
        reach *= 2
    kept = slice(limit + 1 if limit else None)
    starts, ends = np.array(encoded["offset_mapping"][kept], dtype=np.int64).reshape(-1, 2).T
    labelled = np.zeros(len(starts), dtype=bool)
    for start, end in answers:
        if start >= reach:
            break
        labelled |= (ends > start) & (starts < end)
    labelled[:1] = False
    return Example(np.array(encoded["input_ids"][kept], dtype=np.int64), labelled)


def template_notes(rows: list[Any], tokenizer: Any) -> list[str]:
    chats = [row for row in rows if isinstance(row, Chat)]
    if chats and not tokenizer.chat_template:
        return ["The tokenizer has no chat template, so messages were laid out by a plain one."]
    if spelled := sum(_spell_out_tools(chat, tokenizer) != chat.messages for chat in chats):
        return [f"The chat template has no place for tools, so in {spelled:,} rows they were written out as JSON."]
    return []


def _render(row: Completion, tokenizer: Any) -> tuple[str, Iterable[Span]]:
    text = row.prompt + row.completion
    if tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
        text += tokenizer.eos_token
    return text, [(len(row.prompt), len(text))]


def _render_chat(row: Chat, tokenizer: Any) -> tuple[str, Iterable[Span]]:
    def render(messages: list[Message]) -> str:
        template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        tools = row.tools or None
        try:
            return tokenizer.apply_chat_template(messages, tools=tools, chat_template=template, tokenize=False)
        except (TemplateError, TypeError, ValueError) as error:
            raise row.place.error(f"the model's chat template refuses these messages: {error}") from None

    def answers() -> Iterator[Span]:
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            # Templates rewrite earlier turns, so a shorter chat is not a prefix of this one. Swapping the
            # answer, tool calls included, for a mark shows what lies on either side of it.
            marked = [*messages[:index], {"role": "assistant", "content": MARK}, *messages[index + 1 :]]
            before, found, after = render(marked).partition(MARK)
            if found:
                start = _common_length(text, before)
                end = max(start, len(text) - _common_length(text[::-1], after[::-1]))
                yield start, end + _end_of_turn(text[end:], tokenizer)

    messages = _spell_out_tools(row, tokenizer)
    text = render(messages)
    return text, answers()


def _spell_out_tools(row: Chat, tokenizer: Any) -> list[Message]:
    """A template that knows no tools would leave them out without a word, and the row would seem short."""
    template = str(tokenizer.chat_template)
    messages = []
    for message in row.messages:
        if "tool_calls" in message and "tool_calls" not in template:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"]]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            message = rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}
        messages.append(message)
    if row.tools and "tools" not in template:
        tools = json.dumps(row.tools, ensure_ascii=False)
        messages[0] = messages[0] | {"content": f"{tools}\n{messages[0]['content']}"}
    return messages


def _common_length(a: str, b: str) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((index for index, (x, y) in pairs if x != y), min(len(a), len(b)))


def _end_of_turn(rest: str, tokenizer: Any) -> int:
    """The length of the special token that closes an answer: the model must learn to say it."""
    stripped = rest.lstrip()
    closers = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special and (rest.startswith(token.content) or token.content == tokenizer.eos_token)
    ]
    lengths = [len(closer) for closer in closers if stripped.startswith(closer)]
    return len(rest) - len(stripped) + max(lengths) if lengths else 0
