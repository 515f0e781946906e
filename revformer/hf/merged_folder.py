"""Write a fine-tuned model as its base's own folder, with the trained tensors replaced.

So the class, the names, the tensors that we never loaded and the side files all stay what the next
tool expects. A model with a new head is of another class, and gets only its own tensors.
"""

import json
import shutil
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from revformer.errors import UnsupportedError
from revformer.hf.body import Pretrained
from revformer.hf.hub import Source
from revformer.hf.merging import merged_tensors
from revformer.hf.stand_ins import random_model
from revformer.hf.stored_names import StoredNames
from revformer.hf.streaming import layer_of
from revformer.hf.tensor_files import SINGLE_FILE, ShardWriter, read_shards
from revformer.reversible.replay.repetition import sample

Shards = dict[str, dict[str, Tensor]]
SAMPLED = 64  # numbers of each tensor, by which an export is checked


def write_weights(model: Pretrained, folder: Path) -> dict[str, Tensor]:
    """Returns a sample of each tensor that is not the base's."""
    source, is_same_class = model.source, not model.kind.settings
    skeleton = random_model(source, model.kind, model.export_dtype, "meta")
    shards = read_shards(source.folder()) if is_same_class else {SINGLE_FILE: {}}
    names = StoredNames(skeleton, {key for shard in shards.values() for key in shard})
    wanted = _without_ties(skeleton.state_dict(keep_vars=True), names)
    is_quantized = bool(getattr(source.config(), "quantization_config", None))
    if is_quantized:
        _drop_quantized(shards, names, wanted)
    _add_absent(shards, names.stored(wanted))

    writer, samples = ShardWriter(folder, shards), dict[str, Tensor]()
    joined: dict[str, Tensor] = {}  # one stored tensor may hold several of a layer's
    layer, has_changed = "", False

    def write(new: dict[str, Tensor]) -> None:
        samples.update({name: sample(x, SAMPLED) for name, x in new.items()})
        for key, tensor in names.stored(new).items():
            writer.write(key, tensor)

    for name, x, is_new in merged_tensors(model.base):
        if layer_of(name) != layer:
            write(joined if has_changed else {})
            layer, joined, has_changed = layer_of(name), {}, False
        is_new = is_new or is_quantized or not is_same_class
        if name in wanted and names.is_converted(name):
            joined[name], has_changed = x, has_changed or is_new
        elif name in wanted and is_new:
            write({name: x})
        del x  # before the next one is merged
    write(joined if has_changed else {})
    for key, tensor in [*writer.pending.items()]:
        writer.write(key, tensor)
    return samples


def _without_ties(state: dict[str, Tensor], names: StoredNames) -> dict[str, Tensor]:
    """A tensor with several names keeps those that the files have, or else its first."""
    loaded = {*names.loaded_as.values()}
    covered = {id(x) for name, x in state.items() if name in loaded}
    first = {id(x): name for name, x in reversed(state.items()) if id(x) not in covered}
    return {name: x for name, x in state.items() if name in loaded or first.get(id(x)) == name}


def _drop_quantized(shards: Shards, names: StoredNames, wanted: dict[str, Tensor]) -> None:
    """All that is stored for the modules that we have loaded, with their scales and the like."""
    owners = tuple({name.rpartition(".")[0] + "." for name in wanted})
    for shard in shards.values():
        for key in [key for key in shard if names.loaded_as[key].startswith(owners)]:
            del shard[key]
        for key in (key for key, x in shard.items() if x.itemsize == 1 and x.dtype != torch.bool):
            raise UnsupportedError(
                f"The base's {key} is quantized and no part of this run, so it cannot be merged; "
                "use --format peft, or train on the base before its quantization."
            )


def _add_absent(shards: Shards, tensors: dict[str, Tensor]) -> None:
    """Each goes into the file that is smallest so far."""
    present = {key for shard in shards.values() for key in shard}
    sizes = {name: sum(x.nbytes for x in shard.values()) for name, shard in shards.items()}
    for key in sorted(tensors.keys() - present):
        name = min(sizes, key=sizes.__getitem__)
        shards[name][key] = tensors[key]
        sizes[name] += tensors[key].nbytes


def write_side_files(model: Any, folder: Path) -> None:
    """The base's, with only those settings changed that no longer hold."""
    source: Source = model.source
    for name, file in source.side_files().items():
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(file, folder / name)
    if model.kind.settings:
        config = deepcopy(model.unwrapped.config)
        config.update({"architectures": [type(model.unwrapped).__name__]})
        config.dtype = model.export_dtype
        config.save_pretrained(folder)
        (folder / "generation_config.json").unlink(missing_ok=True)
    elif (stops := model.tokenizer.stop_tokens) != source.stop_tokens():
        generation: GenerationConfig = deepcopy(model.unwrapped.generation_config)
        generation.eos_token_id = stops
        generation.to_json_file(folder / "generation_config.json")
    if not model.kind.settings and (system := _default_system_prompt(model.tokenizer.original)):
        # Ollama puts a template of its own in place of the model's, and so would leave this out.
        (folder / "Modelfile").write_text(f'FROM .\nSYSTEM """{system}"""\n', "utf-8")
    for file in folder.glob("*config.json"):
        settings = json.loads(file.read_bytes())
        if (kept := _without_stale(settings)) != settings:
            file.write_text(json.dumps(kept, indent=2) + "\n")


def _default_system_prompt(tokenizer: Any) -> str:
    """What the chat template says for a conversation that has none, if a Modelfile can quote it."""
    user, system = {"role": "user", "content": "?"}, {"role": "system", "content": "\0"}
    with suppress(Exception):  # there may be no template, or no place for such a prompt
        chats = [user], [system, user]
        bare, marked = (tokenizer.apply_chat_template(chat, tokenize=False) for chat in chats)
        before, after = marked.split("\0")
        if bare.startswith(before) and bare.endswith(after):
            prompt = bare[len(before) : len(bare) - len(after)]
            return "" if '"""' in f'{prompt}""' else prompt
    return ""


def _without_stale(settings: Any) -> Any:
    """The weights are no longer quantized, and the base's code is left behind."""
    if not isinstance(settings, dict):
        return settings
    stale = "quantization_config", "auto_map"
    return {key: _without_stale(value) for key, value in settings.items() if key not in stale}
