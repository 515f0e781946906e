"""All that needs transformers or peft. Importing it lets the `Auto` classes load our exports."""

from importlib.util import find_spec

from revformer.errors import ConfigError

if not find_spec("transformers"):
    raise ConfigError("This needs transformers; run: pip install 'revformer[hf]'")

from revformer.hf.modeling import RevformerConfig, RevformerForCausalLM

__all__ = ["RevformerConfig", "RevformerForCausalLM"]
