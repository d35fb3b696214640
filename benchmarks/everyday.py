"""Fine-tuning jobs as people write them, on seeded weights of real shapes. It does not use sweeper to train.

    python -m benchmarks.everyday JOB [OPTIONS]

Save the job's model with --save first. No batch comes twice, and the speed is that of the second half of the steps.
"""

import argparse
import math
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

if "--unsloth" in sys.argv:  # it patches the other libraries as they are imported
    import unsloth

import numpy as np
import torch
import transformers
import trl
from datasets import Dataset
from peft import LoraConfig, get_peft_model

from benchmarks.figures import now, report
from sweeper.models.byte_tokenizer import byte_tokenizer

LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
GEMMA_4B = {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10_240, "num_hidden_layers": 34}
GEMMA_4B |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "vocab_size": 262_208}
GEMMA_4B |= {"sliding_window": 1024}
QWEN_2B = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
QWEN_2B |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN_4B = {"model_type": "qwen3", "hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
QWEN_4B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936}
QWEN_4B |= {"tie_word_embeddings": True}
VISION = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
VISION |= {"deepstack_visual_indexes": [5, 11, 17]}
TINY_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "deepstack_visual_indexes": [0]}
START, END, IMAGE, VIDEO, FIRST_WORD = 3, 4, 5, 6, 7
PATCH_VALUES = 3 * 2 * 16 * 16
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 16, "vocab_size": 260}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2}
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
BATCH, STEP = 2, 8  # examples
CLASSES = 4
SHRINK = 16  # a tiny job's examples are so many times shorter
PROMPTS, ANSWERS, ANSWER_TOKENS = 4, 8, 256  # in a step of GRPO: each prompt gets so many answers
ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32


@dataclass
class Job:
    shape: dict
    in_4_bits: bool
    median: int  # of its examples' lengths, which are log-normal
    longest: int
    system_prompt: int = 0  # unlabelled tokens that come before each example
    has_pairs: bool = False  # of answers to each example, for DPO
    generates: bool = False  # its answers, for GRPO
    steps: int = 600
    per_step: int = STEP  # examples
    rank: int = 16  # of its adapters

    @property
    def classifies(self):
        return self.shape["model_type"] == "bert"

    @property
    def has_images(self):
        return self.shape["model_type"] == "qwen3_vl"


JOBS = {
    "qlora": Job(LLAMA_8B, in_4_bits=True, median=170, longest=2048),
    "gemma": Job(GEMMA_4B, in_4_bits=False, median=750, longest=4096),
    "agent": Job(LLAMA_8B, in_4_bits=True, median=250, longest=800, system_prompt=1200),
    "dpo": Job(LLAMA_8B, in_4_bits=True, median=300, longest=1024, has_pairs=True),
    "vlm": Job({"model_type": "qwen3_vl"}, in_4_bits=False, median=120, longest=512),
    "alpaca": Job(QWEN_4B, in_4_bits=False, median=170, longest=2048, rank=8, steps=400),
    "bert": Job({"model_type": "bert", "num_labels": CLASSES}, in_4_bits=False, median=60, longest=256, per_step=32),
    "grpo": Job(
        QWEN_2B | {"model_type": "qwen3", "tie_word_embeddings": True},
        in_4_bits=False,
        median=300,
        longest=400,
        generates=True,
        steps=12,
        per_step=PROMPTS,
    ),
}


class Clock(transformers.TrainerCallback):
    """Notes the ends of the first step, of the first half, and of the last."""

    def __init__(self, last):
        self.last = last
        self.ends = {}

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.last
        if state.global_step in (1, self.last // 2, self.last):
            self.ends[state.global_step] = now()

    def rate(self, step_tokens):
        """The tokens per second of the second half."""
        half = self.last // 2
        return float(step_tokens[half : self.last].sum()) / (self.ends[self.last] - self.ends[half])


def folder_of(job, models):
    return models / "-".join(str(job.shape.get(key, "base")) for key in ("model_type", "hidden_size"))


def auto_class(job):
    if job.classifies:
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForImageTextToText if job.has_images else transformers.AutoModelForCausalLM


def tokenizer():
    made = byte_tokenizer()
    made.add_special_tokens({"pad_token": "<pad>"})
    return made


def config_of(job, tiny):
    if job.classifies:
        return transformers.AutoConfig.for_model(**job.shape | (TINY if tiny else {}))
    if not job.has_images:
        return transformers.AutoConfig.for_model(**job.shape | (TINY if tiny else {}), max_position_embeddings=32_768)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2] if tiny else [24, 20, 20]}
    text = (TINY if tiny else QWEN_2B) | {"rope_parameters": rope | {"mrope_interleaved": True}}
    vision = (TINY_VISION if tiny else VISION) | {"out_hidden_size": text["hidden_size"]}
    tokens = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    parts = {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}
    return transformers.Qwen3VLConfig(**parts, **tokens, video_token_id=VIDEO)


def save_model(job, models, tiny):
    transformers.set_seed(0)
    with torch.device("cuda" if ON_GPU else "cpu"):
        model = auto_class(job).from_config(config_of(job, tiny), dtype=torch.float32 if job.classifies else DTYPE)
    if job.in_4_bits:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": DTYPE}
        quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
        with tempfile.TemporaryDirectory() as whole:
            model.save_pretrained(whole)
            model = type(model).from_pretrained(whole, quantization_config=quantization, dtype=DTYPE)
    model.save_pretrained(folder_of(job, models))
    processor = tokenizer()
    if job.has_images:
        images, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen3VLVideoProcessor()
        processor = transformers.Qwen3VLProcessor(images, processor, videos)
    processor.save_pretrained(folder_of(job, models))


def examples(job, count, vocabulary, shrink):
    """Yields each with its size in tokens. A pair's prompt counts twice."""
    random = np.random.default_rng(0)

    def length(median, longest):
        return max(4, int(min(median * random.lognormal(0, 0.65), longest)) // shrink)

    def words(count):
        return random.integers(FIRST_WORD, vocabulary, count).tolist()

    def text(count):
        return bytes(random.integers(ord("a"), ord("z"), count, np.uint8)).decode()

    prompt = words(job.system_prompt // shrink)
    for _ in range(count):
        own = length(job.median, job.longest)
        if job.generates:
            yield {"prompt": text(own)}, ANSWERS * (own + ANSWER_TOKENS // shrink)
            continue
        if job.classifies:
            yield {"input_ids": words(own), "labels": int(random.integers(CLASSES))}, own
            continue
        if job.has_pairs:
            chosen, rejected = length(200, 512), length(160, 512)
            yield {"prompt": text(own), "chosen": text(chosen), "rejected": text(rejected)}, 2 * own + chosen + rejected
            continue
        row = {}
        if job.has_images:
            height, width = np.maximum(1, random.integers(8, 21, 2) // shrink).tolist()
            prompt = [START, *[IMAGE] * (height * width), END]
            row["grid"] = [1, 2 * height, 2 * width]
        ids = words(own)
        yield row | {"input_ids": prompt + ids, "labels": [-100] * len(prompt) + ids}, len(prompt) + own


def data_of(job, vocabulary, options):
    """The job's data set, and the tokens of each of its steps."""
    shrink = SHRINK if options.tiny else 1
    rows, sizes = zip(*examples(job, options.steps * job.per_step, vocabulary, shrink), strict=True)
    return Dataset.from_list(list(rows)), np.reshape(sizes, (-1, job.per_step)).sum(1)


def with_images():
    pad = transformers.DataCollatorForSeq2Seq(tokenizer())
    pixels = torch.randn(STEP * 40 * 40, PATCH_VALUES)

    def collate(rows):
        batch = dict(pad([{key: row[key] for key in ("input_ids", "labels")} for row in rows]))
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).long()
        batch["image_grid_thw"] = torch.tensor([row["grid"] for row in rows])
        return batch | {"pixel_values": pixels[: sum(math.prod(row["grid"]) for row in rows)]}

    return collate


def made_up_reward(completion_ids, **_):
    return [float(sum(ids) % 7) for ids in completion_ids]


def load(job, options):
    """The model, and the keywords with which a trainer adds its adapters if it has none."""
    folder, dtype = folder_of(job, options.models), torch.float16 if options.fp16 else DTYPE
    lora = {"r": job.rank, "lora_alpha": 16, "target_modules": TARGETS}
    if options.unsloth:
        fast = unsloth.FastVisionModel if job.has_images else unsloth.FastLanguageModel
        saving = {"use_gradient_checkpointing": "unsloth" if options.checkpointing else False}
        model, _ = fast.from_pretrained(
            str(folder), max_seq_length=32_768, dtype=dtype, load_in_4bit=job.in_4_bits, **saving
        )
        return fast.get_peft_model(model, **lora, **saving), {}
    if job.classifies:
        return auto_class(job).from_pretrained(folder), {}
    model = auto_class(job).from_pretrained(folder, dtype=dtype)
    if job.has_images or options.fp16:  # TRL would cast a 4-bit model's adapters to bf16
        return get_peft_model(model, LoraConfig(**lora)), {}
    return model, {"peft_config": LoraConfig(**lora, task_type="CAUSAL_LM")}


def make_trainer(job, options):
    """Returns it with the tokens of each of its steps."""
    transformers.set_seed(0)
    model, adapters = load(job, options)
    data, step_tokens = data_of(job, model.config.get_text_config().vocab_size, options)
    arguments = {
        "output_dir": "trained/everyday",
        "per_device_train_batch_size": options.batch,
        "gradient_accumulation_steps": STEP // options.batch,
        "gradient_checkpointing": options.checkpointing,
        "train_sampling_strategy": "sequential",
        "num_train_epochs": 1,
        "learning_rate": 2e-5,
        "optim": "adamw_8bit" if job.in_4_bits else "adamw_torch_fused",
        "bf16": ON_GPU and not options.fp16,
        "fp16": options.fp16,
        "save_strategy": "no",
        "logging_steps": 10,
        "disable_tqdm": True,
    }
    if job.has_images:
        config = transformers.TrainingArguments(**arguments, remove_unused_columns=False)
        trainer = transformers.Trainer(model, config, with_images(), data)
    elif job.classifies:
        arguments |= {"per_device_train_batch_size": job.per_step, "gradient_accumulation_steps": 1}
        config = transformers.TrainingArguments(**arguments | {"gradient_checkpointing": False})
        trainer = transformers.Trainer(model, config, train_dataset=data, processing_class=tokenizer())
    elif job.generates:
        arguments |= {"per_device_train_batch_size": ANSWERS, "gradient_accumulation_steps": PROMPTS}
        longest = ANSWER_TOKENS // SHRINK if options.tiny else ANSWER_TOKENS
        answers = {"num_generations": ANSWERS, "max_completion_length": longest}
        config = trl.GRPOConfig(**arguments, **answers, shuffle_dataset=False)
        trainer = trl.GRPOTrainer(model, made_up_reward, config, data, processing_class=tokenizer(), **adapters)
    else:
        kind, config = (trl.DPOTrainer, trl.DPOConfig) if job.has_pairs else (trl.SFTTrainer, trl.SFTConfig)
        config = config(**arguments, max_length=None)
        trainer = kind(model=model, args=config, train_dataset=data, processing_class=tokenizer(), **adapters)
    trainer.remove_callback(transformers.PrinterCallback)
    for weight in trainer.model.parameters():
        if options.fp16 and weight.requires_grad:
            weight.data = weight.data.float()
    return trainer, step_tokens


def parser():
    made = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    made.add_argument("job", choices=JOBS)
    made.add_argument("--models", type=Path, default="models")
    made.add_argument("--save", action="store_true", help="only save the model, unless it is there")
    made.add_argument("--steps", type=int, help="instead of the job's own number")
    made.add_argument("--stop", type=int, help="end after so many of those steps")
    made.add_argument("--batch", type=int, default=BATCH, help=f"examples in a micro-batch; a step has {STEP}")
    made.add_argument("--checkpointing", action=argparse.BooleanOptionalAction, default=True)
    made.add_argument("--fp16", action="store_true")
    made.add_argument("--unsloth", action="store_true", help="load the model with Unsloth")
    made.add_argument("--tiny", action="store_true", help="a small model and short examples, for a CPU")
    return made


def main():
    options = parser().parse_args()
    job = JOBS[options.job]
    options.steps = options.steps or job.steps
    if options.save:
        if not folder_of(job, options.models).exists():
            save_model(job, options.models, options.tiny)
        return
    trainer, step_tokens = make_trainer(job, options)
    last = options.stop or options.steps
    trainer.add_callback(clock := Clock(last))
    began = now()
    loss = trainer.train().training_loss
    print(f"The first step ended {clock.ends[1] - began:.1f} s after train(). The mean loss is {loss:.3f}.")
    report(clock.rate(step_tokens))


if __name__ == "__main__":
    main()
