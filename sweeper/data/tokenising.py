"""From rows to examples, with the loss on the answers only."""

from typing import Any

import numpy as np
from jinja2 import TemplateError

from sweeper.data.rows import Chat, Completion, Row
from sweeper.records.examples import Example

PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token or '' if message.role == 'assistant' }}{{ '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt }}"
)
MARK = "\ue000answer\ue000"  # private-use characters, which no template treats specially

Span = tuple[int, int]


def tokenise(row: Row, tokenizer: Any) -> Example:
    """The whole text is tokenised at once, as in training; its answers are then found by character."""
    text, answers = _render_chat(row, tokenizer) if isinstance(row, Chat) else _render(row, tokenizer)
    # A chat template brings its own BOS, and so may a text: a second one would be wrong.
    has_bos = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    add_special = isinstance(row, Completion) and not has_bos
    encoded = tokenizer(text, add_special_tokens=add_special, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(encoded["offset_mapping"], dtype=np.int64).reshape(-1, 2).T
    labelled = np.zeros(len(starts), dtype=bool)
    for start, end in answers:
        labelled |= (ends > start) & (starts < end)
    labelled[:1] = False
    return Example(np.array(encoded["input_ids"], dtype=np.int64), labelled)


def _render(row: Completion, tokenizer: Any) -> tuple[str, list[Span]]:
    if not row.completion:
        return row.prompt, []
    text = row.prompt + row.completion
    if tokenizer.eos_token and not text.endswith(tokenizer.eos_token):
        text += tokenizer.eos_token
    return text, [(len(row.prompt), len(text))]


def _render_chat(row: Chat, tokenizer: Any) -> tuple[str, list[Span]]:
    def render(messages: list[dict[str, Any]]) -> str:
        template = None if tokenizer.chat_template else PLAIN_TEMPLATE
        try:
            return tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        except TemplateError as error:
            raise row.place.error(f"the model's chat template refuses these messages: {error}") from None

    if not row.messages:
        return "", []
    text = render(row.messages)
    answers = []
    for index, message in enumerate(row.messages):
        if message["role"] != "assistant":
            continue
        # Templates rewrite earlier turns, so a shorter chat is not a prefix of this one. Swapping the
        # answer for a mark shows what lies on either side of it.
        marked = [*row.messages[:index], {**message, "content": MARK}, *row.messages[index + 1 :]]
        before, found, after = render(marked).partition(MARK)
        if found:
            start = _common_length(text, before)
            end = max(start, len(text) - _common_length(text[::-1], after[::-1]))
            answers.append((start, end + _end_of_turn(text[end:], tokenizer)))
    return text, answers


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
