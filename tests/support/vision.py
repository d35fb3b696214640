"""Tiny vision-language models whose text has positions in three dimensions, and their batches."""

import numpy as np
import torch
import transformers
from jobs import SHAPE, Job, adapted, padded, token_rows

START, END, IMAGE, VIDEO = 250, 251, 252, 253
PATCH = 4


def qwen_vl(model_type="qwen3_vl", head_size=16):
    rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [head_size // 4, *[head_size // 8] * 2]}
    text = SHAPE | {"hidden_size": 4 * head_size, "head_dim": head_size, "rope_parameters": rope}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": PATCH}
    vision |= {"out_hidden_size": 4 * head_size, "initializer_range": 0.1}
    vision |= {"deepstack_visual_indexes": [0, 1]} if model_type == "qwen3_vl" else {"fullatt_block_indexes": [1]}
    tokens = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=vision, video_token_id=VIDEO, **tokens
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def rows_with_images():
    random = np.random.default_rng(0)
    rows = []
    for row in token_rows():
        grid = [1, *(2 * random.integers(1, 4, 2)).tolist()]
        image = [START, *[IMAGE] * (grid[1] * grid[2] // 4), END]
        pixels = torch.from_numpy(random.normal(size=(grid[1] * grid[2], 6 * PATCH**2))).float()
        text = {"input_ids": image + row["input_ids"], "labels": [-100] * len(image) + row["labels"]}
        rows.append({"text": text, "grid": grid, "pixels": pixels})
    return rows


def collate(rows):
    batch = padded([row["text"] for row in rows])
    batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE).long()
    batch["pixel_values"] = torch.cat([row["pixels"] for row in rows])
    return batch | {"image_grid_thw": torch.tensor([row["grid"] for row in rows])}


def job(model_type="qwen3_vl", targets=("q_proj", "v_proj", "up_proj"), head_size=16, **arguments):
    def model():
        return adapted(qwen_vl(model_type, head_size), target_modules=list(targets), task_type=None)

    return Job(model, rows=rows_with_images, collator=collate, arguments={"remove_unused_columns": False} | arguments)
