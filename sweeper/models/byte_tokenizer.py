"""A byte-level tokenizer, for models that are built from a config and have no tokenizer of their own."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

BOS = "<s>"
EOS = "</s>"


def byte_tokenizer() -> Any:
    from transformers import PreTrainedTokenizerFast  # imported late, so that bad data is refused quickly

    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), BOS, EOS]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, merges=[]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, symbols.index(BOS))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=BOS, eos_token=EOS)
