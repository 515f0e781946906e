"""Write records and what a model says of them as JSON Lines."""

import base64
import json
import math
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from revformer.drafts import replacing
from revformer.errors import ConfigError


def json_line(example: Any, results: dict[str, Any]) -> str:
    """A field that has the name of a result stays, with "input_" before it."""
    kept, values = {}, example if isinstance(example, dict) else {}
    for key, value in values.items():
        name = key
        while name in results or (name != key and (name in values or name in kept)):
            name = f"input_{name}"
        kept[name] = value
    return json.dumps(_plain(kept | results), allow_nan=False) + "\n"


def _plain(value: Any) -> Any:
    """JSON has no NaN, dates or bytes."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # tensors, arrays and their numbers
        return _plain(value.tolist())
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if isinstance(value, int | str | None) else str(value)


def check_output(output: Path, inputs: list[Path]) -> None:
    if not output.parent.is_dir() or (output.exists() and not output.is_file()):
        raise ConfigError(
            f"--output {output} cannot be written; name a file in an existing folder."
        )
    if output.exists() and any(map(output.samefile, inputs)):
        raise ConfigError(f"--output {output} is part of --data; write it elsewhere.")


@contextmanager
def writing_lines(output: Path) -> Iterator[IO[str]]:
    """Whatever is at `output` stays until the new file is whole.

    Until then the rows go to a file without a name, so not even a kill leaves anything behind.
    """
    output = output.resolve()
    try:
        with tempfile.TemporaryFile(
            "w+", encoding="ascii", newline="\n", dir=output.parent
        ) as rows:
            yield rows
            rows.seek(0)
            with (
                replacing(output) as draft,
                draft.open("w", encoding="ascii", newline="\n") as file,
            ):
                shutil.copyfileobj(rows, file)
    except OSError as error:
        raise ConfigError(
            f"--output {output} cannot be written ({error.strerror}); free some space, or name "
            "another."
        ) from None


def short(values: np.ndarray) -> list[float]:
    """With no more digits than single precision has."""
    return [float(str(value)) for value in values.astype(np.float32)]
