"""Lift what earlier releases stored to today's formats, so that all other code knows only those.

Each step is a pure function from one version's JSON to the next one's. `tests/released/` runs them
on files that those releases wrote. When a default changes, a step writes the old one into the
stored config, so the stored run does not change.
"""

from collections.abc import Callable, Collection
from copy import deepcopy
from typing import Any

Json = dict[str, Any]

# The defaults up to checkpoint format 2, of the keys whose defaults are different now.
_DEFAULTS_UP_TO_2: Json = {
    "model.base_dtype": "fp32",
    "model.gate_noise": 0.0,
    "model.grow_buckets": False,
    "model.ngrams": [],
    "model.redraw_every": 1000,
    "model.trained_tokens": [],
    "data.isolate_documents": False,
    "data.split_seed": None,
    "optim.clear_ngrams": False,
    "task.eval_examples": 1,
    "task.replace_with": "vocabulary",
}
# The same for format 3, in which a key may have had several.
_DEFAULTS_OF_3: dict[str, list[Any]] = {
    "model.ngrams": [[2, 3, 4, 6]],
    "model.causal": [True],
    "model.dim": [128],
    "model.depth": [4],
    "model.heads": [4],
    "model.ff_dim": [None],
    "model.pattern": [["lsh", "local"]],
    "model.positions": ["rotary", "learned"],
    "model.gate_noise": [2.0],
    "model.embedding_std": [1.0],
    "model.dropout": [0.0],
    "model.memory": ["reversible"],
    "data.seq_len": [1024],
    "data.text_field": ["text"],
    "trainer.batch_size": [4, 8],
    "trainer.micro_batch_size": [2, 1],
    "trainer.max_epochs": [None],
    "optim.lr": [0.02, 2e-5, 3e-4],
    "trainer.steps": [700, 200],
    "trainer.eval_every": [200, 50],
    "optim.warmup_steps": [20, 5],
    "optim.clear_ngrams": [True],
}


def checksummed(manifest: Json) -> Json:
    """The part of a checkpoint's manifest that its checksum covers."""
    left_out = ("sha256", "format") if manifest.get("format") in (1, 2) else ("sha256",)
    return {key: value for key, value in manifest.items() if key not in left_out}


def lift_checkpoint(manifest: Json, optimizer_tensors: Callable[[], Collection[str]]) -> Json:
    if manifest["format"] == 1:
        manifest = _checkpoint_1_to_2(manifest, optimizer_tensors())
    if manifest["format"] == 2:
        manifest = _checkpoint_2_to_3(manifest)
    return _checkpoint_3_to_4(manifest) if manifest["format"] == 3 else manifest


def _checkpoint_1_to_2(manifest: Json, optimizer_tensors: Collection[str]) -> Json:
    """Format 1 knew two optimizers, whose state was all in tensors."""
    config, metrics = manifest["config"], manifest["metrics"]
    states = {name.rpartition("/")[2] for name in optimizer_tensors}
    groups = {"AdamW": 2 * ("exp_avg" in states), "Muon": int("momentum_buffer" in states)}
    if not any(groups.values()):  # no step had been taken, as when the first ones overflow in fp16
        groups = {"AdamW": 2, "Muon": int(config["optim"]["name"] == "muon")}
    kinds = [kind for kind, count in groups.items() if count]
    validation = {"eval_tokens": config["trainer"]["eval_tokens"]}
    validation |= {"examples": metrics["examples"]} if "examples" in metrics else {}
    added = {
        "identity": {"source": "a config" if "init_from" in config else "Python"},
        "validation": validation,
        "optimizer": {
            "kinds": kinds,
            "state": {},
            "groups": [{"dict": []}] * sum(groups.values()),
            "own": [{"dict": [{"tuple": ["state", {"dict": []}]}]}] * len(kinds),
        },
        "fraction_bits": None,
    }
    return added | manifest | {"format": 2}


def _checkpoint_2_to_3(manifest: Json) -> Json:
    config = deepcopy(manifest["config"])
    if config["optim"]["decay_steps"] == config["trainer"]["steps"]:
        config["optim"]["decay_steps"] = None  # the trainer wrote it, and now follows the steps
    if manifest["identity"]["source"] == "a config":
        for key, value in _DEFAULTS_UP_TO_2.items():
            section, name = key.split(".")
            config[section].setdefault(name, value)
        data = config["data"]
        data.pop("reader_version", None)
        if data["format"] == "auto" and str(data["path"]).lower().endswith(".npy"):
            data["format"] = "tokens"  # the rows of an array were read as one text
    return manifest | {"format": 3, "config": config}


def _checkpoint_3_to_4(manifest: Json) -> Json:
    manifest = deepcopy(manifest)
    callbacks = {"ngram_tables": {"cleared_at": manifest.pop("cleared_at", 0)}}
    origins = {}
    if manifest["identity"]["source"] == "a config":
        config = manifest["config"]
        has_cleared_tables = config["model"]["ngrams"] and config["optim"]["clear_ngrams"]
        is_text = config["task"]["name"] in ("lm", "mlm")
        config["data"] |= {
            "reshuffle": not (has_cleared_tables and is_text),
            "split_by": "position",
            "numbers": "tokens",
        }
        config["trainer"]["eval_at_start"] = False
        added = "data.numbers", "data.reshuffle", "data.split_by", "trainer.eval_at_start"
        origins = dict.fromkeys(added, "the default")
        if config["model"].get("lora_rank") and config["model"].get("lora_targets") is None:
            config["model"]["lora_targets"] = "all-linear"
            origins["model.lora_targets"] = "the default"
        # Format 3 does not say who set a value. One that was a default counts as that.
        earlier = [(key, [default]) for key, default in _DEFAULTS_UP_TO_2.items()]
        for key, defaults in *earlier, *_DEFAULTS_OF_3.items():
            section, name = key.split(".")
            origins |= {key: "the default"} if config[section].get(name) in defaults else {}
    return manifest | {"format": 4, "callbacks": callbacks, "origins": origins}


def lift_store(meta: Json, checksum: Callable[[Json], str]) -> Json:
    """Format 1 had no checksum, and format 2 no hash of each record."""
    if meta["format"] not in (1, 2):
        return meta
    meta = {"formats": ["jsonl", "text"], "label_kind": "class"} | meta
    stored = meta.pop("sha256") if meta["format"] == 2 else checksum(meta)
    lifted = meta | {"format": 3, "records": None}
    return lifted | {"sha256": checksum(lifted) if stored == checksum(meta) else stored}


def earlier_store_keys(
    file_stats: Any, reading: Json, label_kind: str, tokenizer_key: Any
) -> list[Any]:
    """What the folder of a store is named after: in format 2, and by both readers of format 1."""
    newer = "split_field", "by_names", "columns"
    reading = {key: value for key, value in reading.items() if key not in newer}
    short_key = tokenizer_key[:3] if isinstance(tokenizer_key, list) else tokenizer_key
    first = [[1, file_stats, options, short_key] for options in (reading | {"version": 2}, reading)]
    return [[2, file_stats, reading, label_kind, tokenizer_key], *first]


def lift_job(job: Json) -> Json:
    """Format 1 had a digest of the settings. A job's checkpoint has the settings themselves."""
    if job["format"] != 1:
        return job
    return {key: value for key, value in job.items() if key != "digest"} | {"format": 2}
