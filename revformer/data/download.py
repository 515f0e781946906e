"""Find a named corpus on disk, or fetch it."""

import hashlib
import http.client
import queue
import threading
import urllib.request
from pathlib import Path
from typing import Any

from filelock import FileLock
from tqdm import tqdm

from revformer.data.config import DataConfig
from revformer.data.members import open_members
from revformer.drafts import replacing
from revformer.errors import DataError

_PATIENCE = 8  # seconds until an answer


def places_of(config: DataConfig) -> list[Path]:
    """Where a named corpus may lie."""
    suffixes = "", ".gz", ".zip", ".bz2", ".xz", ".zst"
    return [Path(config.dir, config.name + suffix) for suffix in suffixes]


def is_to_be_downloaded(config: DataConfig) -> bool:
    return bool(config.url) and not (config.path or any(map(Path.is_file, places_of(config))))


def named_corpus(config: DataConfig) -> Path:
    folder, name, places = Path(config.dir), config.name, places_of(config)
    advice = f"Put the file at {places[0]} (or {name}.gz or {name}.zip there), or set data.path."
    if found := next(filter(Path.is_file, places), None):
        return found
    if config.url is None:
        raise DataError(f"There is no corpus {name}, and no data.url to fetch it from. {advice}")
    target = next((place for place in places[1:] if config.url.endswith(place.suffix)), places[0])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{name}.lock"):
            if not target.exists():
                with replacing(target) as draft:
                    _fetch(config.url, draft, name)
                    _check(draft, config.checksum)
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = getattr(error, "reason", error)
        raise DataError(f"{config.url} could not be downloaded ({reason}). {advice}") from None
    return target


def _fetch(url: str, path: Path, name: str) -> None:
    with _open(url) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length", 0)) or None
        with tqdm(desc=f"downloading {name}", total=size, unit="B", unit_scale=True) as bar:
            while block := response.read(1 << 16):
                file.write(block)
                bar.update(len(block))
        if size and file.tell() != size:
            raise ValueError(f"the connection closed after {file.tell()} of {size} bytes")


def _open(url: str) -> Any:
    """In a thread, because a socket's timeout does not cover the lookup of the host's name."""
    answers: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def ask() -> None:
        try:
            answers.put(urllib.request.urlopen(url, timeout=30))
        except Exception as error:
            answers.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        answer = answers.get(timeout=_PATIENCE)
    except queue.Empty:
        raise TimeoutError(f"no answer in {_PATIENCE} seconds") from None
    if isinstance(answer, Exception):
        raise answer
    return answer


def _check(path: Path, checksum: str | None) -> None:
    """`checksum` is "algorithm:hex", or SHA-256 in hex, of the extracted contents."""
    if checksum is None:
        return
    algorithm, _, expected = checksum.rpartition(":")
    digest = hashlib.new(algorithm or "sha256", usedforsecurity=False)
    for member in open_members(path, packed=["tar"]):
        for block in member.blocks:
            digest.update(block)
    if digest.hexdigest() != expected.lower():
        raise ValueError(f"its checksum is {digest.hexdigest()}, not data.checksum={checksum}")
