"""Find a pretrained model by its name or folder, pin its revision, and load its parts."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from huggingface_hub import hf_hub_download, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from revformer.data.files import file_digest
from revformer.errors import ConfigError, RevformerError
from revformer.settings import HUB_NAME

logger = logging.getLogger(__name__)

T = TypeVar("T")
_GENERATION = "generation_config.json"
_PARTS = ".json", ".safetensors", ".bin", ".jinja", ".model"  # of a folder, that decide the model
_TOKENIZER = "tokenizer_config.json"
_TEMPLATE = "chat_template.jinja"
_WEIGHTS = """.safetensors .index.json .bin .pt .pth .ckpt .pkl .h5 .msgpack .ot .npz .onnx
    .onnx_data .gguf .tflite .mlmodel .nemo""".split()  # noqa: SIM905
_NO_SIDE_FILES = *_WEIGHTS, "adapter_config.json", ".py", ".pyc", ".ipynb", ".sh", ".so"


class Source(NamedTuple):
    name: str  # on the hub, or an absolute path
    revision: str  # a commit, or the digest of a folder's files

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Source":
        if (folder := Path(name).expanduser().absolute()).is_dir():
            found = _digest(folder)
            if revision not in (None, found):
                raise ConfigError(
                    f"The files in {folder} are not those of model.revision={revision}; restore "
                    "the model that the run was trained on."
                )
            return cls(str(folder), found)
        if not HUB_NAME.fullmatch(name):
            raise ConfigError(
                f"model.pretrained={name} is no folder, and no name on the Hugging Face hub; give "
                "one such as HuggingFaceTB/SmolLM2-135M-Instruct, or put the folder back."
            )
        try:
            return cls(name, _snapshot(name, revision).name)
        except Exception as error:  # its own, its HTTP client's and the file system's
            at = f" at model.revision={revision}" if revision else ""
            raise ConfigError(
                f"model.pretrained={name}{at} is no folder, and cannot be had from the hub or its "
                f"cache ({gist(error)}). Check the name and the connection; for a gated model, "
                "run `hf auth login`."
            ) from None

    def load(self, kind: Any, **options: Any) -> Any:
        """`kind.from_pretrained`, which never gets to run code that comes with a model."""
        load = partial(kind.from_pretrained, trust_remote_code=False, **options)
        return self._load(partial(_cached_first, load), kind.__name__)

    def _load(self, load: Callable[[str, str], Any], kind: str) -> Any:
        try:
            return load(self.name, self.revision)
        except (MemoryError, RevformerError):
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ConfigError(
                    f"model.pretrained={self.name} needs code of its own, which is never run here. "
                    "Load it yourself, and pass it to revformer.rewind."
                ) from None
            raise ConfigError(
                f"model.pretrained={self.name} cannot be loaded with {kind} "
                f"({gist(error)}); give a whole model that fits the task, with its tokenizer."
            ) from error

    def tokenizer(self) -> Any:
        return self._load(_whole_tokenizer, "AutoTokenizer")

    def config(self) -> Any:
        return self.load(AutoConfig)

    def folder(self) -> Path:
        """On the hub, the cache's. It has the files that have been fetched so far."""
        is_local = Path(self.name).is_absolute()
        return Path(self.name) if is_local else _snapshot(self.name, self.revision)

    def side_files(self) -> dict[str, Path]:
        """All but weights and code, by their relative paths. Folders of weights, such as those
        for other runtimes, are left out whole, and so are deeper ones."""
        if not Path(self.name).is_absolute():
            patterns = [
                *(f"*{ending}" for ending in _NO_SIDE_FILES),
                "*/*/*",
                "onnx/*",
                "original/*",
            ]
            try:
                snapshot_download(self.name, revision=self.revision, ignore_patterns=patterns)
            except Exception as error:  # its own, its HTTP client's and the file system's
                logger.warning(
                    "Only the cached files of %s are copied (%s).", self.name, gist(error)
                )
        root = self.folder()
        inner = (path for path in root.glob("[!.]*") if path.is_dir())
        plain = (d for d in inner if not any(x.name.endswith((*_WEIGHTS,)) for x in d.rglob("*")))
        files = (file for folder in (root, *plain) for file in folder.glob("[!.]*"))
        kept = (x for x in files if x.is_file() and not x.name.endswith(_NO_SIDE_FILES))
        return {file.relative_to(root).as_posix(): file for file in kept}

    def stop_tokens(self) -> list[int]:
        """Those on which the model's own `generate` ends."""
        ends = getattr(self.config().get_text_config(), "eos_token_id", None)
        with suppress(OSError, EntryNotFoundError):  # not every model has this file
            if not _is_known(self.name, _GENERATION, self.revision):
                hf_hub_download(self.name, _GENERATION, revision=self.revision)
            ends = GenerationConfig.from_pretrained(self.folder()).eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or ())


def tokenizer_definition(name: str) -> str:
    """The tokenizer of a model on the hub or in a folder, as a tokenizer.json would hold it."""
    try:
        return _whole_tokenizer(name, None).backend_tokenizer.to_str()
    except Exception as error:  # its own, its HTTP client's and the file system's
        raise ConfigError(
            f"data.tokenizer={name} is no tokenizer here, on the hub or in its cache "
            f"({gist(error)}). Check the name and the connection, or give a tokenizer.json."
        ) from None


def _whole_tokenizer(name: str, revision: str | None) -> Any:
    """A tokenizer also loads without its settings or its template, but then is another one."""
    if _is_known(name, _TOKENIZER, revision):
        tokenizer = _cached_first(_load_tokenizer, name, revision)
        if tokenizer.chat_template or _is_known(name, _TEMPLATE, revision):
            return tokenizer
    return _load_tokenizer(name, revision=revision)


def _is_known(name: str, file: str, revision: str | None) -> bool:
    """Whether the cache has this file or knows that there is none, so the hub need not be asked."""
    return Path(name).exists() or try_to_load_from_cache(name, file, revision=revision) is not None


def _load_tokenizer(name: str, **options: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False, **options)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what it makes of a config alone
        raise ValueError("it has no vocabulary")
    return tokenizer


def _snapshot(name: str, revision: str | None) -> Path:
    """The cache's folder for this revision. Only if there is none is the hub asked."""
    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(cached, str):
        cached = hf_hub_download(name, "config.json", revision=revision)
    return Path(cached).parent


def _cached_first(load: Callable[..., T], name: str, revision: str | None) -> T:
    """Given a name, transformers would ask the hub, and wait for it, even for a cached model."""
    if Path(name).exists():
        return load(name)
    for file in "config.json", "tokenizer.json":
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            try:
                return load(str(Path(cached).parent))
            except ConfigError:
                raise
            except (OSError, ValueError, TypeError, AttributeError):
                pass  # other files may be missing
    return load(name, revision=revision)


def gist(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:200]}"


def _digest(folder: Path) -> str:
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{folder} has no config.json; give a folder that save_pretrained wrote.")
    files = sorted(path for path in folder.iterdir() if path.suffix in _PARTS and path.is_file())
    digests = [(file.name, _file_digest(file, file.stat().st_mtime_ns)) for file in files]
    return "sha256-" + hashlib.sha256(repr(digests).encode()).hexdigest()[:32]


@cache
def _file_digest(path: Path, modified: int) -> str:
    return file_digest(path)
