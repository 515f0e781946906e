"""Short errors, exit statuses and tables."""

import argparse
import errno
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

from revformer.data.config import FORMATS
from revformer.errors import RevformerError
from revformer.training.distributed.launch import exit_now, show_warnings
from revformer.training.distributed.world import is_launched
from revformer.training.reporting.metrics import printable

_BAD_PLACE = errno.ENAMETOOLONG, errno.EROFS, errno.EACCES, errno.ELOOP, errno.ENOSPC


def run_command(command: Callable[[], Any]) -> None:
    show_warnings()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that drafts go
    status: Any = 0
    try:
        command()
    except RevformerError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        status = 1
    except SystemExit as stop:
        status = stop.code or 0
        if isinstance(status, str):
            print(printable(status), file=sys.stderr)
            status = 1
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        exit_now(141)
    except OSError as error:
        if error.errno not in _BAD_PLACE or error.filename is None:
            raise
        name = str(error.filename)
        shown = name if len(name) <= 200 else f"{name[:200]}..."
        print(f"error: {shown} cannot be used ({error.strerror}); give another.", file=sys.stderr)
        status = 1
    if is_launched():
        exit_now(status)
    if status:
        sys.exit(status)


def add_import_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers your own parts; may be repeated",
    )


def add_checkpoint_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group().add_argument
    add("--best", action="store_true", default=True, help="take a run's best checkpoint (default)")
    add("--last", action="store_false", dest="best", help="take its newest one")


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_checkpoint_flags(parser)
    add("--seq-len", type=int, metavar="N", help="another length than in training")
    add("--batch-size", type=int, metavar="N", help="sequences in a forward pass")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], help="as in training by default")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--nproc", type=int, default=1, metavar="N", help="local processes")


def add_reading_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=FORMATS, help="of --data, if it is not recognised")
    parser.add_argument("--text-field", metavar="NAME", help="of the records in --data")
    parser.add_argument("--encoding", metavar="NAME", help="of the text in --data")
    parser.add_argument("--token-dtype", metavar="TYPE", help="of the ids in --data, as uint32")


def table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    cells = [list(header), *([cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def cell(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
