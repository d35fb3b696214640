"""Turns rows into examples: text is tokenised with the loss on its answers, and lengths get random ids."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jinja2 import TemplateError

from sweeper.data.rows import Chat, Completion, Length, Message, is_answer
from sweeper.records import Example

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
MARKER = "\ue000answer\ue000"  # private-use characters, which no template treats specially
CHARACTERS_PER_TOKEN = 6  # a first guess, a little above English
MARGIN_TOKENS = 256  # cutting a text changes only the tokens next to the cut

Span = tuple[int, int]


def tokenise(row: Completion | Chat, tokenizer: Any, limit: int | None) -> Example:
    """Tokenise the whole row at once, as training does. Keep `limit + 1` tokens, so that truncation can be counted."""
    text, answers = _render_chat(row, tokenizer) if isinstance(row, Chat) else _render(row, tokenizer)
    # A chat template brings its own BOS, and so may a text: a second one would be wrong.
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    add_special = isinstance(row, Completion) and not has_bos
    # A tokenizer takes hundreds of bytes per token, so only the start of a huge row is tokenised.
    reach = (limit + MARGIN_TOKENS) * CHARACTERS_PER_TOKEN if limit else len(text)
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


def synthesise(lengths: list[Length], vocabulary: int, shrink: int, seed: int) -> list[Example]:
    """Generate one example per length. Ids follow Zipf's law, as words do."""
    generator = np.random.default_rng(seed)
    cumulative = np.cumsum(1 / np.arange(1, vocabulary + 1))
    examples = []
    for length in lengths:
        tokens = max(2, length.tokens // shrink)
        first_labelled = max(1, tokens + length.labelled_last // -shrink)
        ids = np.searchsorted(cumulative, generator.random(tokens) * cumulative[-1])
        examples.append(Example(ids.astype(np.int64), np.arange(tokens) >= first_labelled))
    return examples


def template_notes(rows: list[Any], tokenizer: Any) -> list[str]:
    chats = [row for row in rows if isinstance(row, Chat)]
    if chats and not tokenizer.chat_template:
        return ["The tokenizer has no chat template, so messages were laid out by a plain one."]
    if inlined := sum(_inline_tools(chat, tokenizer) != chat.messages for chat in chats):
        return [f"The chat template has no place for tools, so in {inlined:,} rows they were written out as JSON."]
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
            raise row.where.error(f"the model's chat template refuses these messages: {error}") from None

    def answers() -> Iterator[Span]:
        for index, message in enumerate(messages):
            if not is_answer(message):
                continue
            # Templates rewrite earlier turns, so a shorter chat is not a prefix of this one. Swapping the
            # answer, tool calls included, for a marker shows where it starts and ends.
            marked = [*messages[:index], {"role": "assistant", "content": MARKER}, *messages[index + 1 :]]
            before, found, after = render(marked).partition(MARKER)
            if found:
                start = _common_length(text, before)
                end = max(start, len(text) - _common_length(text[::-1], after[::-1]))
                yield start, end + _end_of_turn(text[end:], tokenizer)

    messages = _inline_tools(row, tokenizer)
    text = render(messages)
    return text, answers()


def _inline_tools(row: Chat, tokenizer: Any) -> list[Message]:
    """Write tools and tool calls into the content as JSON, if the chat template would silently omit them."""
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
    return next((index for index, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _end_of_turn(rest: str, tokenizer: Any) -> int:
    """Return the length of the special token that closes an answer. It is labelled, so the model learns to stop."""
    stripped = rest.lstrip()
    closers = [
        token.content
        for token in tokenizer.added_tokens_decoder.values()
        if token.special and (rest.startswith(token.content) or token.content == tokenizer.eos_token)
    ]
    lengths = [len(closer) for closer in closers if stripped.startswith(closer)]
    return len(rest) - len(stripped) + max(lengths) if lengths else 0
