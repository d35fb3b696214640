"""Turns rows into examples: text is tokenised with the loss on its answers, and lengths get random ids."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from sweeper.data.chats import ChatLayout, Rendered
from sweeper.data.rows import Chat, Completion, Length
from sweeper.data.template import Span, common_length
from sweeper.records import Example

CHARACTERS_PER_TOKEN = 6  # a first guess, a little above English
MARGIN_TOKENS = 256  # cutting a text changes only the tokens next to the cut


class RowTokenizer:
    """Gives a row the tokens and labels that TRL's SFTTrainer gives it."""

    def __init__(self, tokenizer: Any, limit: int | None) -> None:
        self.tokenizer = tokenizer
        self.limit = limit
        self.chats = ChatLayout(tokenizer)

    def __call__(self, row: Completion | Chat) -> Example:
        """Tokenise the whole row at once, as training does. Keep one token too many, so truncation can be counted."""
        rendered = self.chats.render(row) if isinstance(row, Chat) else self._render(row)
        # A chat template brings its own BOS, and so may a text: a second one would be wrong.
        has_bos = bool(self.tokenizer.bos_token) and rendered.text.startswith(self.tokenizer.bos_token)
        add_special = isinstance(row, Completion) and not has_bos
        ids, offsets = self._encode(rendered.text, add_special)
        if rendered.prompt is None:
            labelled = _touching(offsets, rendered.answers)
        else:  # tokens can merge across the prompt's end, so the completion starts where the two sequences part
            labelled = np.arange(len(ids)) >= common_length(self._encode(rendered.prompt, add_special)[0], ids)
        labelled &= ~_touching(offsets, rendered.ignored)
        labelled[:1] = False
        return Example(np.array(ids, dtype=np.int64), labelled)

    def _render(self, row: Completion) -> Rendered:
        text = row.prompt + row.completion
        eos = self.tokenizer.eos_token or ""
        return Rendered(text if text.endswith(eos) else text + eos, prompt=row.prompt)

    def _encode(self, text: str, add_special: bool) -> tuple[list[int], list[Span]]:
        """A tokenizer takes hundreds of bytes per token, so only the start of a huge text is tokenised."""
        limit = self.limit
        options = {"return_offsets_mapping": True, "verbose": False}
        reach = (limit + MARGIN_TOKENS) * CHARACTERS_PER_TOKEN if limit else len(text)
        while True:
            encoded = self.tokenizer(text[:reach], add_special_tokens=add_special, **options)
            if not limit or reach >= len(text) or len(encoded["input_ids"]) > limit + MARGIN_TOKENS:
                kept = slice(limit + 1 if limit else None)
                return encoded["input_ids"][kept], encoded["offset_mapping"][kept]
            reach *= 2


def _touching(offsets: list[Span], spans: list[Span]) -> NDArray[np.bool_]:
    starts, ends = np.array(offsets, dtype=np.int64).reshape(-1, 2).T
    touched = np.zeros(len(offsets), dtype=bool)
    for start, end in spans:
        touched |= (ends > start) & (starts < end)
    return touched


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
