"""Find a pretrained model by its name or folder, pin its revision, and load its parts."""

import hashlib
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError
from transformers import AutoConfig, AutoTokenizer

from revformer.data.files import file_digest
from revformer.errors import ConfigError
from revformer.settings import HUB_NAME

_PARTS = ".json", ".safetensors", ".bin", ".jinja", ".model"  # of a folder, that decide the model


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
            how: Any = {"revision": revision, "local_files_only": not _is_reachable(name)}
            return cls(name, Path(hf_hub_download(name, "config.json", **how)).parent.name)
        except Exception as error:  # its own, its HTTP client's and the file system's
            at = f" at model.revision={revision}" if revision else ""
            raise ConfigError(
                f"model.pretrained={name}{at} is no folder, and cannot be had from the hub or its "
                f"cache ({_gist(error)}). Check the name and the connection; for a gated model, "
                "run `hf auth login`."
            ) from None

    def load(self, kind: Any, **options: Any) -> Any:
        """`kind.from_pretrained`, which never gets to run code that comes with a model."""
        revision = None if Path(self.name).is_absolute() else self.revision
        try:
            return kind.from_pretrained(
                self.name, revision=revision, trust_remote_code=False, **options
            )
        except MemoryError:
            raise
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise ConfigError(
                    f"model.pretrained={self.name} needs code of its own, which is never run here. "
                    "Load it yourself, and pass it to revformer.rewind."
                ) from None
            raise ConfigError(
                f"model.pretrained={self.name} cannot be loaded with {kind.__name__} "
                f"({_gist(error)}); give a whole causal language model with its tokenizer."
            ) from error

    def config(self) -> Any:
        return self.load(AutoConfig)


def tokenizer_definition(name: str) -> str:
    """The tokenizer of a model on the hub or in a folder, as a tokenizer.json would hold it."""
    try:
        is_local = Path(name).exists() or not _is_reachable(name)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, local_files_only=is_local
        )
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary")
        return tokenizer.backend_tokenizer.to_str()
    except Exception as error:  # its own, its HTTP client's and the file system's
        raise ConfigError(
            f"data.tokenizer={name} is no tokenizer here, on the hub or in its cache "
            f"({_gist(error)}). Check the name and the connection, or give a tokenizer.json."
        ) from None


def _is_reachable(name: str) -> bool:
    """Asks once. A download would try for half a minute before it looks into the cache."""
    try:
        get_hf_file_metadata(hf_hub_url(name, "config.json"))
    except Exception as error:
        return isinstance(error, HfHubHTTPError)  # which is an answer
    return True


def _gist(error: Exception) -> str:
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
