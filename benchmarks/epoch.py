"""One epoch of tagging with a pretrained encoder: our trainer beside a plain transformers loop.

FILE has JSON lines with `tokens` and `tags`. Both sides take all of it in steps of 16 records, in
fp32, and save the model. Ours has its default settings, but validates only once, on 16 records.
The seconds are those of a whole process, and the repeats are interleaved.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import torch
import transformers as tf


def plain_loop(name: str, file: Path) -> None:
    records = [*map(json.loads, file.read_bytes().splitlines())]
    tags = sorted({tag for record in records for tag in record["tags"]})
    tokenizer = tf.AutoTokenizer.from_pretrained(name)
    model = tf.AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags)).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    random.Random(0).shuffle(records)
    for start in range(0, len(records), 16):
        batch = records[start : start + 16]
        words = [record["tokens"] for record in batch]
        inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
        labels = [
            [-100 if at is None else tags.index(record["tags"][at]) for at in inputs.word_ids(row)]
            for row, record in enumerate(batch)
        ]
        model(**inputs, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained("model")


def seconds_of(arguments: list[str], file: Path) -> float:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "val.jsonl").write_bytes(b"\n".join(file.read_bytes().splitlines()[:16]))
        began = time.perf_counter()
        subprocess.run([sys.executable, *arguments], cwd=scratch, capture_output=True, check=True)
        return time.perf_counter() - began


def compare(name: str, file: Path, repeats: int) -> None:
    ours = [
        "-m",
        "revformer.train",
        "task=tagging",
        f"model.pretrained={name}",
        f"data.path={file}",
    ]
    ours += ["data.val_path=val.jsonl", "trainer.max_epochs=1", "trainer.eval_every=0"]
    sides = {
        "plain loop": [__file__, str(file), f"--model={name}", "--plain"],
        "ours": [*ours, "trainer.precision=fp32"],
    }
    rounds = [[seconds_of(side, file) for side in sides.values()] for _ in range(repeats)]
    for side, times in zip(sides, zip(*rounds, strict=True), strict=True):
        print(f"{side}: {median(times):.1f} s ({min(times):.1f}-{max(times):.1f})")
    print(f"ratio: {median(ours / plain for plain, ours in rounds):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--plain", action="store_true", help="only run the plain loop")
    flags = parser.parse_args()
    if flags.plain:
        plain_loop(flags.model, flags.file)
    else:
        compare(flags.model, flags.file.resolve(), flags.repeats)
