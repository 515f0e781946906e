"""Import bitsandbytes, the library of quantized weights and 8-bit optimizers."""

import logging
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from revformer.errors import ConfigError


def import_bitsandbytes(setting: str) -> Any:
    """On some CPUs, its import would have the package `kernels` download code and run it.

    That code serves only inference, so the package is hidden meanwhile.
    """
    if not find_spec("bitsandbytes"):
        raise ConfigError(f"{setting} needs bitsandbytes; run: pip install 'revformer[hf]'")
    modules: Any = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # which would ask for the package
    was_disabled, logger.disabled = logger.disabled, True
    try:
        return import_module("bitsandbytes")
    finally:
        logger.disabled = was_disabled
        del modules["kernels"]
        modules.update({"kernels": kernels} if kernels else {})
