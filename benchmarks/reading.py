"""Time and peak memory of opening a corpus in each format, at two sizes, in fresh processes."""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

FILES = "a.txt a.jsonl a.csv a.parquet a.arrow a.fa a.jsonl.zst a.tar a.bin".split()  # noqa: SIM905


def texts(size: int) -> Iterator[str]:
    """Of 1,000 letters, all different."""
    rng = random.Random(0)
    return (rng.randbytes(500).hex() for _ in range(size // 1000))


def write(path: Path, size: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq
    from backports import zstd

    suffix = path.suffix
    if suffix in (".parquet", ".arrow"):  # in one batch, the worst that a writer does
        table = pa.table({"text": list(texts(size))})
        new = pq.ParquetWriter if suffix == ".parquet" else pa.ipc.new_file
        with new(str(path), table.schema) as writer:
            writer.write_table(table)
    elif suffix == ".tar":
        write(inner := path.with_suffix(".jsonl"), size)
        with tarfile.open(path, "w") as archive:
            archive.add(inner, inner.name)
    else:
        with (zstd.open if suffix == ".zst" else open)(path, "wt", newline="") as file:
            if suffix == ".csv":
                csv.writer(file).writerows([["id", "text"]])
                csv.writer(file).writerows(enumerate(texts(size)))
            elif ".jsonl" in path.suffixes:
                file.writelines(json.dumps({"text": text}) + "\n" for text in texts(size))
            elif suffix == ".bin":
                file.writelines(text[:500].replace("", "\0")[1:] for text in texts(size))
            else:  # FASTA as one sequence, like a chromosome
                file.write(">chr1\n" * (suffix == ".fa"))
                file.writelines(text + "\n" for text in texts(size))


def measure(path: Path) -> None:
    from revformer.data.config import DataConfig
    from revformer.data.corpus import open_corpus
    from revformer.data.tokenizer import Tokenizer

    seconds = []
    for _ in "first", "again":
        start = time.perf_counter()
        open_corpus(DataConfig(path=str(path), dir=str(path.parent)), Tokenizer())
        seconds.append(time.perf_counter() - start)
    print(json.dumps([*seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.child:
        job, path, size = flags.child
        return write(Path(path), int(size)) if job == "write" else measure(Path(path))
    print("file         seconds  x as long  more MB  seconds at the next start")
    for name in FILES:
        results = []
        for size in flags.megabytes:
            with tempfile.TemporaryDirectory() as scratch:
                for job in "write", "measure":
                    child = "--child", job, str(Path(scratch, name)), str(size * 10**6)
                    output = subprocess.check_output([sys.executable, __file__, *child])
            results.append(json.loads(output))
        (small, small_again, less), (large, again, more) = results
        figures = f"{large:7.2f}  {large / small:9.1f}  {more - less:7.0f}"
        print(f"{name:11}  {figures}  {small_again:.3f}, {again:.3f}", flush=True)
    return None


if __name__ == "__main__":
    main()
