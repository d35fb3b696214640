"""Shows that a large JSONL file is sampled in little memory, and that its longest example is still found.

Usage: python scripts/benchmark-data.py [--gb 2] [--tokenizer openai-community/gpt2]
"""

import argparse
import json
import random
import resource
import sys
import tempfile
import time
from pathlib import Path

from sweeper.config import Data, Workload
from sweeper.data import dataset

LIMIT_MB = 500
PLANTED = "This is the planted row."
WORDS = ["step", "token", "the", "of", "gradient", "memory", "and", "café", "layer", "a", "loss", "budget.\n"]


def generate(path: Path, size: int) -> None:
    draw = random.Random(0)

    def line(prompt: str, words: int) -> bytes:
        return json.dumps({"prompt": prompt, "completion": " ".join(draw.choices(WORDS, k=words))}).encode() + b"\n"

    lines = [line(f"Question {number}: ", draw.randint(20, 700)) for number in range(5000)]
    with path.open("wb") as file:
        for share, last in ((0.7, line(PLANTED, 5000)), (1.0, b"")):
            while file.tell() < share * size:
                file.writelines(draw.choices(lines, k=100))
            file.write(last)


def peak_mb() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gb", type=float, default=2.0)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "large.jsonl"
        generate(path, int(arguments.gb * 1e9))
        workload = Workload(data=Data(str(path)))
        start = time.perf_counter()
        source = dataset.read(workload.data, workload.seed)
        seconds = time.perf_counter() - start
        print(f"read: {path.stat().st_size / 1e9:.2f} GB, {source.rows.total:,} rows, {seconds:.0f} s")
        print(f"peak after reading: {peak_mb():.0f} MB")

    from transformers import AutoTokenizer  # only now, so that its own memory can be told apart

    tokenizer = AutoTokenizer.from_pretrained(arguments.tokenizer)
    print(f"peak after loading the tokenizer: {peak_mb():.0f} MB")
    start = time.perf_counter()
    data = dataset.encode(source, workload, tokenizer, len(tokenizer), context=None)
    print(f"peak after encoding, which took {time.perf_counter() - start:.0f} s: {peak_mb():.0f} MB")
    longest = max(data.shuffled + data.longest, key=len)
    found = PLANTED in tokenizer.decode(longest.ids)
    print(f"longest: {len(longest):,} tokens, {'the' if found else 'NOT the'} planted row")
    return 0 if found and peak_mb() < LIMIT_MB else 1


if __name__ == "__main__":
    sys.exit(main())
