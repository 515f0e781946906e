"""Tiny transformers models with random weights, and batches for them."""

import os
import subprocess
import sys

import tokenizers
import torch
import transformers as tf

from revformer.runs.config import RunConfig
from revformer.runs.registry import backbone_for
from tests.support import sample_text

VOCABULARY = 211
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 48, "num_hidden_layers": 5,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 8, "attention_dropout": 0.1}
CAUSAL = tf.AutoModelForCausalLM
SEQ2SEQ = tf.AutoModelForSeq2SeqLM

ARCHITECTURES = {
    "llama": (CAUSAL, DECODER),
    "qwen3": (CAUSAL, DECODER | {"tie_word_embeddings": True}),
    "gemma2": (CAUSAL, DECODER | {"final_logit_softcapping": 0.05, "sliding_window": 4}),
    "mixtral": (CAUSAL, DECODER | {"num_local_experts": 4, "output_router_logits": True}),
    "gpt2": (CAUSAL, SIZES),
    "bert": (tf.AutoModelForMaskedLM, SIZES),
    "t5": (SEQ2SEQ, {
        "vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 48, "num_layers": 4,
        "num_heads": 2, "decoder_start_token_id": 0,
    }),
    "vit": (tf.AutoModelForImageClassification, SIZES | {
        "image_size": 8, "patch_size": 2, "hidden_dropout_prob": 0.1,
    }),
    # These scale their logits, add a bias to them, run MLP and attention side by side, or scan.
    "cohere": (CAUSAL, DECODER),
    "granite": (CAUSAL, DECODER | {"logits_scaling": 3.0, "residual_multiplier": 0.5}),
    "bart": (SEQ2SEQ, {
        "vocab_size": VOCABULARY, "d_model": 16, "encoder_layers": 3, "decoder_layers": 3,
        "encoder_attention_heads": 2, "decoder_attention_heads": 2, "encoder_ffn_dim": 32,
        "decoder_ffn_dim": 32, "decoder_layerdrop": 0.3,
    }),
    "gpt_neox": (CAUSAL, SIZES),
    "mamba": (CAUSAL, SIZES | {"state_size": 4}),
}  # fmt: skip


def build(name, **changes):
    auto, sizes = ARCHITECTURES.get(name, (CAUSAL, SIZES))
    torch.manual_seed(0)
    return auto.from_config(tf.AutoConfig.for_model(name, **sizes | changes)).train()


def batch_for(name, length=24):
    """With padding on the right in one row, and on the left in another."""
    generator = torch.Generator().manual_seed(0)
    if name == "vit":
        return {
            "pixel_values": torch.randn(3, 3, 8, 8, generator=generator),
            "labels": torch.tensor([0, 1, 1]),
        }
    tokens = torch.randint(3, VOCABULARY, (3, length), generator=generator)
    mask = torch.ones_like(tokens)
    mask[1, -5:] = mask[2, :4] = 0
    return {
        "input_ids": tokens,
        "attention_mask": mask,
        "labels": tokens.masked_fill(mask == 0, -100),
    }


def download(name):
    """Into the cache, by a process of its own, since the tests themselves run offline."""
    code = (
        "import sys, transformers as tf\n"
        "for kind in tf.AutoTokenizer, tf.AutoModelForCausalLM: kind.from_pretrained(sys.argv[1])"
    )
    subprocess.run(
        [sys.executable, "-c", code, name], env=os.environ | {"HF_HUB_OFFLINE": "0"}, check=True
    )


TEMPLATE = (
    "{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}"
    "{{ raise_exception('odd role') }}{% endif %}"
    "<turn>{{ m.role }}\n{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def save_base(folder, name="llama", template=TEMPLATE, with_start=False, **changes):
    """A pretrained model as `save_pretrained` leaves it, with a tokenizer."""
    save_tokenizer(folder, template, with_start)
    build(name, **{"vocab_size": 300} | changes).save_pretrained(folder)
    return folder


def save_tokenizer(folder, template=TEMPLATE, with_start=False):
    backend = tokenizers.ByteLevelBPETokenizer()
    special = ["<turn>", "<s>", "<end>"]
    backend.train_from_iterator(
        [sample_text(5000)], 290, special_tokens=special, show_progress=False
    )
    tokenizer = tf.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(backend.to_str()),
        bos_token="<s>", eos_token="<end>", chat_template=template, add_bos_token=with_start,
    )  # fmt: skip
    tokenizer.save_pretrained(folder)


def quantized(folder, method):
    if method == "torchao":
        from torchao.quantization import Int8WeightOnlyConfig

        config = tf.TorchAoConfig(Int8WeightOnlyConfig())
    else:
        bits = {"load_in_4bit": method == "nf4", "load_in_8bit": method == "int8"}
        config = tf.BitsAndBytesConfig(**bits, bnb_4bit_quant_type="nf4")
    return CAUSAL.from_pretrained(folder, quantization_config=config)


def rewind_for_training(model, config, device):
    """As a run does to a `PretrainedLM` with this `ModelConfig`."""
    keys = {f"model.{name}": value for name, value in vars(config).items()}
    backbone_for(RunConfig.from_keys(keys)).prepare_for_training(model, device)
