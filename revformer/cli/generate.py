"""Continue a prompt with the model in a checkpoint, printing the text as it comes."""

import argparse
import sys
from collections.abc import Iterable
from dataclasses import replace
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from revformer.cli.console import add_checkpoint_flags, add_import_flag, run_command
from revformer.data.images import is_image
from revformer.data.tokenizer import Tokenizer
from revformer.drafts import replacing
from revformer.errors import ConfigError, require_at_least, require_at_most
from revformer.models.decoding import Sampling
from revformer.models.encoder_decoder import EncoderDecoder
from revformer.models.language_model import LanguageModel
from revformer.runs.config import RunConfig
from revformer.runs.load import load
from revformer.runs.registry import import_modules
from revformer.runs.tasks.objectives.next_token import sample_images
from revformer.training.checkpoints.format import find_checkpoint
from revformer.training.distributed.world import pick_device, tuned_process
from revformer.training.reporting.metrics import printable


def main() -> None:
    parser = argparse.ArgumentParser("python -m revformer.generate", description=__doc__)
    add = parser.add_argument
    add("path", type=Path, metavar="DIR", help="a checkpoint or a run")
    add_checkpoint_flags(parser)
    add("--prompt", default="", metavar="TEXT", help="by default, the start of a document")
    add("--max-new-tokens", type=int, metavar="N", help="256, or as many as the positions allow")
    add("--temperature", type=float, default=0.8, metavar="T", help="0 takes the likeliest token")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that sum to P")
    add("--stop-token", type=int, metavar="ID", help="stop when this token is drawn")
    add("--seed", type=int, metavar="N", help="makes the text repeatable")
    add("--output", type=Path, metavar="FILE", help="for a model of images: a .png of samples")
    add("--samples", type=int, default=16, metavar="N", help="the number of those images")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add_import_flag(parser)
    flags = parser.parse_args()
    run_command(lambda: _run(flags))


def _run(flags: argparse.Namespace) -> None:
    import_modules(flags.imports)
    with tuned_process(device := pick_device(flags.device)):
        _generate(flags, device)


def _generate(flags: argparse.Namespace, device: torch.device) -> None:
    seed = torch.seed() if flags.seed is None else flags.seed
    sampling = Sampling(flags.temperature, flags.top_k, flags.top_p, flags.stop_token, seed)
    model = load(flags.path, best=flags.best, device=device)
    if flags.output:
        _draw(model, flags, seed)
        return
    if isinstance(model, EncoderDecoder):
        _translate(model, flags, sampling)
        return
    if not isinstance(model, LanguageModel) and hasattr(model, "generate"):
        _ask_own_model(model, flags, device)
        return
    if (
        not isinstance(model, LanguageModel)
        or not model.config.causal
        or model.vocab_size < model.tokenizer.base_size
    ):
        raise ConfigError(
            f"The model in {flags.path} does not generate text; use a language model, or give "
            "your own class a method `generate`."
        )
    tokenizer = model.tokenizer
    prompt = tokenizer.prompt(flags.prompt)
    count = flags.max_new_tokens
    if count is None:
        count = int(max(1, min(256, model.longest_input - len(prompt))))
    steps = model.stream(torch.tensor([prompt], device=device), None, count, sampling)
    sys.stdout.write(printable(tokenizer.trimmed(flags.prompt)))
    _print(tokenizer, prompt, steps, flags.stop_token)


def _draw(model: Any, flags: argparse.Namespace, seed: int) -> None:
    checkpoint = find_checkpoint(flags.path.expanduser(), flags.best, "settings")
    shape, output = RunConfig.from_checkpoint(checkpoint).data.row_shape, flags.output.expanduser()
    if not (isinstance(model, LanguageModel) and model.config.causal and shape and is_image(shape)):
        raise ConfigError(
            "--output needs task=lm on an array of images. For flat rows, train with their shape, "
            "as in data.row_shape=[28,28]."
        )
    if flags.prompt or output.suffix.lower() != ".png" or not output.parent.is_dir():
        raise ConfigError("--output takes a .png file in an existing folder, and no --prompt.")
    require_at_least(1, samples=flags.samples)
    require_at_most(4096, samples=flags.samples)
    how = {"temperature": flags.temperature, "top_k": flags.top_k, "top_p": flags.top_p}
    with replacing(output) as draft:
        sample_images(model, shape, flags.samples, seed=seed, **how).save(draft, "PNG")
    print(output)


def _ask_own_model(model: Any, flags: argparse.Namespace, device: torch.device) -> None:
    """A user's class is called as `ReformerLM.generate` is, with the flags that are given."""
    options = {"top_k": flags.top_k, "top_p": flags.top_p, "stop_token": flags.stop_token}
    options = {name: value for name, value in options.items() if value is not None}
    prompt = _prompt_for(model.tokenizer, flags.prompt)
    count = 256 if flags.max_new_tokens is None else flags.max_new_tokens
    arguments = torch.tensor([prompt], device=device), count, flags.temperature
    try:
        signature(model.generate).bind(*arguments, **options)
    except TypeError as error:
        raise ConfigError(
            f"{type(model).__name__}.generate must take (prompt, max_new_tokens, temperature), "
            f"and the flags that you give as keywords: {error}."
        ) from None
    torch.manual_seed(torch.seed() if flags.seed is None else flags.seed % 2**64)
    with torch.no_grad():
        row = model.generate(*arguments, **options)[0]
    if row[: len(prompt)].tolist() != prompt:
        raise ConfigError(
            f"{type(model).__name__}.generate must return the prompt followed by the new tokens."
        )
    if getattr(model.tokenizer, "continues_prompt", True):
        sys.stdout.write(printable(getattr(model.tokenizer, "trimmed", str)(flags.prompt)))
    _print(model.tokenizer, prompt, row[len(prompt) :], flags.stop_token)


def _prompt_for(tokenizer: Any, text: str) -> list[int]:
    """A user's model may bring a tokenizer of another class."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer.prompt(text)
    return tokenizer.encode(text) or [tokenizer.separator]


def _translate(model: EncoderDecoder, flags: argparse.Namespace, sampling: Sampling) -> None:
    """The prompt is the source. As in training, a separator ends it, and both ends of a target."""
    end = model.tokenizer.separator
    source = torch.tensor(
        [[*model.tokenizer.encode(flags.prompt), end]], device=model.head.weight.device
    )
    count = flags.max_new_tokens or model.config.max_len or 256
    steps = model.stream(source, None, end, count, replace(sampling, stop_token=end))
    _print(model.tokenizer, [], steps, end)


def _print(
    tokenizer: Tokenizer, context: list[int], steps: Iterable[Tensor], stop: int | None
) -> None:
    tokens = (token for step in steps if (token := int(step)) != stop)
    for text in tokenizer.decode_stream(context, tokens):
        print(printable(text), end="", flush=True)
    print()
