"""A language-model backbone with a head of its own, run several times through a gated feedback path."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import LlamaConfig, LlamaModel

from sweeper import Task

VOCABULARY = 4096
CLASSES = 16
HEAD_SIZE = 32


class Looped(nn.Module):
    def __init__(self, width: int, depth: int, loops: int) -> None:
        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": width // HEAD_SIZE}
        self.backbone = LlamaModel(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=depth, **sizes))
        self.feedback = nn.Linear(width, width, bias=False)
        self.gate = nn.Parameter(torch.zeros(width))  # while it is shut, the feedback path gets no gradient
        self.head = nn.Linear(width, CLASSES)
        self.loops = loops

    def forward(self, ids: Tensor) -> Tensor:
        embedded = inputs = self.backbone.embed_tokens(ids)
        for _ in range(self.loops):
            hidden = self.backbone(inputs_embeds=inputs, use_cache=False).last_hidden_state
            inputs = embedded + self.gate * self.feedback(hidden)
        return self.head(hidden)


class CompileCheck(Task):
    def __init__(self, width: int, depth: int, loops: int, typical_length: int, longest: int | None = None) -> None:
        self.width = width
        self.depth = depth
        self.loops = loops
        self.typical_length = typical_length
        self.longest = longest

    def build(self) -> nn.Module:
        return Looped(self.width, self.depth, self.loops)

    def examples(self) -> list[Tensor]:
        lengths = (self.typical_length * torch.empty(128).log_normal_(0, 1)).ceil().long()
        return [
            torch.randint(VOCABULARY, (int(length),)) for length in lengths.sort(descending=True)[0][: self.longest]
        ]

    def terms(self, example: Tensor) -> int:
        return len(example)

    def loss(self, model: nn.Module, examples: list[Tensor]) -> Tensor:
        """Each token is classed by its id."""
        ids = pad_sequence(examples, batch_first=True, padding_value=-1).to(self.device)
        real = ids >= 0
        return F.cross_entropy(model(ids.clamp_min(0))[real].float(), ids[real] % CLASSES, reduction="none")
