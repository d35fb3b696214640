"""LLaMA-Factory's LoRA example, on the model and the steps of an everyday job. It takes that script's arguments."""

import tempfile

import transformers
from llamafactory.train.tuner import run_exp

from benchmarks.everyday import JOBS, ON_GPU, STEP, Clock, data_of, folder_of, parser
from benchmarks.figures import report


def main():
    options = parser().parse_args()
    job = JOBS[options.job]
    options.steps = options.steps or job.steps
    folder = folder_of(job, options.models)
    data, step_tokens = data_of(job, transformers.AutoConfig.from_pretrained(folder).vocab_size, options)
    clock = Clock(options.stop or options.steps)
    with tempfile.TemporaryDirectory() as scratch:
        data.map(lambda row: {"attention_mask": [1] * len(row["input_ids"])}).save_to_disk(f"{scratch}/data")
        arguments = {
            "model_name_or_path": str(folder),
            "stage": "sft",
            "do_train": True,
            "finetuning_type": "lora",
            "lora_rank": job.rank,
            "lora_target": "all",
            "dataset": "tokenized",  # any name will do beside the path
            "tokenized_path": f"{scratch}/data",
            "template": "empty",
            "disable_shuffling": True,
            "dataloader_num_workers": 4,
            "output_dir": f"{scratch}/trained",
            "per_device_train_batch_size": options.batch,
            "gradient_accumulation_steps": STEP // options.batch,
            "num_train_epochs": 1,
            "learning_rate": 2e-5,
            "bf16": ON_GPU,
            "save_strategy": "no",
            "logging_steps": 10,
            "report_to": "none",
            "disable_tqdm": True,
        }
        run_exp(arguments, callbacks=[clock])
    report(clock.rate(step_tokens))


if __name__ == "__main__":
    main()
