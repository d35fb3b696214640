"""A user's training script, in many kinds: `python train.py KIND [JSON of more training arguments]`.

After training, it saves the change of its weights as update.pt.
"""

import json
import os
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers as tf
from accelerate import Accelerator
from datasets import Dataset
from forking import chats
from grpo_jobs import generating_job
from jobs import SHAPE, Job, adapted, bare, fsdp_on_cpu, in_4_bits, padded, token_rows, tokenizer, weights
from transformers.distributed import DistributedConfig
from trl_jobs import OWN_STEPS, PAIRS, job, long_pairs, with_reference

IMAGE, PIXELS = 259, (3, 8, 8)  # the token that stands for one of an image's four patches, and an image's shape
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
VISION |= {"image_size": 8, "patch_size": 4}
LONGEST = 400  # tokens in the one long example


def tagger():
    return bare("bert", tf.AutoModelForTokenClassification, hidden_dropout_prob=0, attention_probs_dropout_prob=0)


def tagged_rows():
    return [row | {"labels": [token % 2 for token in row["input_ids"]]} for row in token_rows()]


def translator():
    shape = {"vocab_size": 260, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    return tf.T5ForConditionalGeneration(tf.T5Config(**shape, dropout_rate=0, decoder_start_token_id=0))


def translated_rows():
    return [row | {"labels": row["input_ids"][:3:-2]} for row in token_rows()]


def captioner():
    parts = {"text_config": tf.LlamaConfig(**SHAPE), "vision_config": tf.CLIPVisionConfig(**VISION)}
    config = tf.LlavaConfig(**parts, image_token_index=IMAGE, vision_feature_layer=-1)
    return adapted(tf.LlavaForConditionalGeneration(config), target_modules=["q_proj", "up_proj", "linear_1"])


def captioned_rows():
    return [
        {"input_ids": [IMAGE] * 4 + row["input_ids"], "labels": [-100] * 4 + row["labels"]}
        | {"pixel_values": torch.randn(PIXELS)}
        for row in token_rows()
    ]


def with_images(rows):
    text = padded([{key: row[key] for key in ("input_ids", "labels")} for row in rows])
    return text | {"pixel_values": torch.stack([row["pixel_values"] for row in rows])}


def image_rows():
    return [{"pixel_values": torch.randn(PIXELS), "labels": index % 2} for index in range(24)]


def one_long_row():
    return [*token_rows(700, 12), {"input_ids": [9] * LONGEST, "labels": [9] * LONGEST}]


def dated_rows():
    """From a chat template that prints the time, as Llama 3.2's prints the date."""
    template = "{{ strftime_now('%X.%f') }}"
    print("It is", now := tokenizer().apply_chat_template([{"role": "user"}], chat_template=template, tokenize=False))
    return [{key: [*now.encode(), *ids] for key, ids in row.items()} for row in token_rows()]


def slow_when_packed():
    model = adapted()
    norm = model.get_base_model().model.norm

    class Slow(type(norm)):
        def forward(self, hidden):
            time.sleep(0.3 * (len(hidden) == 1))
            return super().forward(hidden)

    norm.__class__ = Slow
    return model


def experts():
    shape = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    return adapted(bare("qwen3_moe", **shape), target_modules=["q_proj", "v_proj"])


def own_accelerator():
    """As scripts do to learn their rank. It fixes accelerate's mixed precision for the whole process."""
    Accelerator(cpu=True, mixed_precision="bf16")
    return Job(arguments={"bf16": True})


def small_card(dtype=torch.float32):
    """A model that runs out of memory on more than 120 positions at once."""
    model = adapted(bare().to(dtype))
    norm = model.get_base_model().model.norm

    class Limited(type(norm)):
        def forward(self, hidden):
            if hidden.shape[:2].numel() > 120 and hidden.requires_grad:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return super().forward(hidden)

    norm.__class__ = Limited
    return model


def watched():
    """A model that notes the width of each batch that it trains on."""
    model = adapted()
    norm = model.get_base_model().model.norm

    class Watched(type(norm)):
        def forward(self, hidden):
            with Path("widths.txt").open("a") as widths:
                print(hidden.shape[1], file=widths)
            return super().forward(hidden)

    norm.__class__ = Watched
    return model


class Diary(tf.TrainerCallback):
    def on_train_begin(self, *_, **__):
        Path("diary.txt").touch()

    on_init_end = on_step_end = on_log = on_train_begin


def busy_before_training(trainer):
    os.environ["CUDA_VISIBLE_DEVICES"] = "3"
    print(f"loss {trainer.evaluate()['eval_loss']}, on the devices [{os.environ['CUDA_VISIBLE_DEVICES']}]")
    trainer.save_model("before")
    trainer.save_state()


def noisy():
    """It asks for everything that leaves a trace."""
    arguments = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_on_start": True}
    arguments |= {"push_to_hub": True, "report_to": "tensorboard"}
    keywords = {"eval_dataset": token_rows(), "callbacks": [Diary()], "compute_metrics": Diary().on_log}
    return Job(arguments=arguments, keywords=lambda _: keywords, then=busy_before_training)


def loaded_in_shards():
    """As transformers shards a model itself, which fails on any other number of ranks."""
    bare(num_hidden_layers=1).save_pretrained(folder := f"model-{os.environ['RANK']}")
    return tf.AutoModelForCausalLM.from_pretrained(folder, distributed_config=DistributedConfig(fsdp_size=2))


def slowly(rows):
    time.sleep(0.1)
    return padded(rows)


def unseeded_weights():
    model = bare()
    model.model.norm.weight.data += np.random.default_rng().random()
    return model


def unseeded_batches(rows):
    return padded([row | {"input_ids": np.random.default_rng().permutation(row["input_ids"]).tolist()} for row in rows])


class Regressor(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(3, 1)

    def forward(self, pixel_values, labels):
        return {"loss": (self.linear(pixel_values.mean((2, 3)))[:, 0] - labels).square().mean()}


def misleading():
    """A model that trains, although its config does not describe it."""
    model = adapted()
    model.get_base_model().get_output_embeddings = lambda: 1 / 0
    return model


class Generating(tf.Trainer):
    def compute_loss(self, model, inputs, **more):
        self.model.generate(input_ids=inputs["input_ids"][:1, :3], max_new_tokens=1)
        return super().compute_loss(model, inputs, **more)


KINDS = {name: lambda job=job: job for name, job in OWN_STEPS.items()} | {
    "plain": Job,
    "chats": partial(Job, rows=chats),
    "chats with dropout": partial(Job, partial(adapted, lora_dropout=0.1), rows=chats),
    "every weight": partial(Job, bare),
    "loaded in shards": partial(Job, loaded_in_shards),
    "DPO of one layer": partial(job, "DPO", PAIRS, with_reference, model=partial(bare, num_hidden_layers=1)),
    "DPO on long answers": long_pairs,
    "tokens": partial(Job, tagger, rows=tagged_rows),
    "seq2seq": partial(Job, translator, tf.Seq2SeqTrainer, tf.Seq2SeqTrainingArguments, translated_rows),
    "vision-language": partial(Job, captioner, rows=captioned_rows, collator=with_images),
    "images": partial(
        Job, lambda: tf.ViTForImageClassification(tf.ViTConfig(**VISION)), rows=image_rows, collator=None
    ),
    "plain module": partial(Job, Regressor, rows=image_rows, collator=None),
    "misleading": partial(Job, misleading),
    "slow when packed": partial(Job, slow_when_packed, rows=lambda: token_rows(24, 8)),
    "stream": partial(Job, rows=lambda: Dataset.from_list(token_rows()).to_iterable_dataset()),
    "model_init": partial(Job, lambda: None, keywords=lambda _: {"model_init": lambda: adapted()}),
    "QLoRA": partial(Job, lambda: adapted(in_4_bits())),
    "in bf16": partial(Job, lambda: adapted(bare().bfloat16())),
    "experts": partial(Job, experts),
    "own accelerator": own_accelerator,
    "noisy": noisy,
    "one long example": partial(Job, watched, rows=lambda: Dataset.from_list(one_long_row())),
    "dated": partial(Job, rows=dated_rows),
    "small card": partial(Job, small_card),
    "small card in bf16": partial(Job, partial(small_card, torch.bfloat16)),
    "slow loader": partial(Job, collator=slowly),
    "no training": partial(Job, then=lambda _: sys.exit()),
    "failing": partial(Job, then=lambda _: Path("missing.jsonl").read_text()),
    "failing step": partial(Job, collator=lambda rows: padded(rows) | {"labels": torch.zeros(1, 2).long()}),
    "unseeded weights": partial(Job, unseeded_weights),
    "unseeded batches": partial(Job, collator=unseeded_batches),
    "generating": partial(Job, trainer=Generating),
    "GRPO": generating_job,
    "GRPO in bf16": partial(generating_job, arguments={"bf16": True, "num_iterations": 2}),
    "RLOO": partial(generating_job, "RLOO"),
}


def main(kind, arguments="{}", switches=None):
    if switches:
        import switching

        switching.at_random(int(switches))
    with fsdp_on_cpu():
        trainer = KINDS[kind]().build("trained", **json.loads(arguments))
        before = weights(trainer.model)
        trainer.train()
    update = weights(trainer.model) - before
    if trainer.is_world_process_zero():
        torch.save(update, "update.pt")


if __name__ == "__main__":
    main(*sys.argv[1:])
