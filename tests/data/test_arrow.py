"""Arrow files, and the folders that `save_to_disk` writes."""

from pathlib import Path

import datasets
import pyarrow.feather
import pytest

from sweeper.errors import BadInput
from sweeper.records.examples import fingerprint

TEMPLATE = "{% for m in messages %}{{ m | tojson }}{% endfor %}"
ROWS = [
    {
        "messages": [
            {"role": "user", "content": f"Q{number}"},
            {"role": "assistant", "content": "A", "extra": {f"key{number}": number}},
        ]
    }
    for number in range(4)
]


@pytest.fixture
def examples(load):
    return lambda path, **settings: fingerprint(load(path, template=TEMPLATE, **settings).shuffled)


def test_every_way_of_saving_gives_the_rows_of_the_jsonl(jsonl, examples):
    table = datasets.Dataset.from_list(ROWS)
    table.save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"text": "left in the folder as a cache"})
    as_json = table.features.copy() | {"messages": datasets.List(datasets.Json())}
    datasets.Dataset.from_list(ROWS, datasets.Features(as_json)).save_to_disk("mixed")
    datasets.load_from_disk("mixed").to_parquet("mixed.parquet")
    pyarrow.feather.write_feather(table.data.table, "rows.feather")
    paths = "saved", "saved/data-*.arrow", "mixed", "mixed.parquet", "rows.feather"
    assert set(map(examples, paths)) == {examples(jsonl(*ROWS))}


def test_a_split_is_chosen_from_a_saved_dataset_dict(jsonl, examples):
    splits = {"train": ROWS[:3], "test": ROWS[3:]}
    datasets.DatasetDict({name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}).save_to_disk("set")
    assert examples("set") == examples("set/train") == examples(jsonl(*splits["train"]))
    assert examples("set", split="test") == examples(jsonl(*splits["test"]))
    with pytest.raises(BadInput, match="Valid choices: train, test"):
        examples("set", split="validation")


def test_a_saved_folder_that_is_damaged_or_empty_is_refused(examples):
    datasets.Dataset.from_list(ROWS).save_to_disk("set", num_shards=2)
    first, second = sorted(Path("set").glob("*.arrow"))
    second.write_bytes(second.read_bytes()[:-40])
    with pytest.raises(BadInput, match=f"{second} is damaged or cut short"):
        examples("set")
    first.unlink()
    with pytest.raises(BadInput, match=f"{first} cannot be read"):
        examples("set")
    Path("set/state.json").write_text('{"_data_files": []}')
    with pytest.raises(BadInput, match="is empty"):
        examples("set")
    Path("set/state.json").write_text("{")
    with pytest.raises(BadInput, match="damaged or incomplete"):
        examples("set")
