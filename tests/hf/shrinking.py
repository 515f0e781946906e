"""A tiny config of any architecture in transformers, made from its default one."""

import dataclasses

import torch
import transformers as tf

VOCABULARY = 320
_SIZES = {
    VOCABULARY: """vocab_size vocab_size_per_layer_input decoder_vocab_size text_vocab_size
        src_vocab_size tgt_vocab_size unpadded_vocab_size entity_vocab_size shape_vocab_size
        pronunciation_vocab_size encoder_hash_byte_group_vocab""",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions context_length",
    48: """intermediate_size ffn_dim d_ff dff n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim
        ffn_hidden_size intermediate_size_mlp d_inner mlp_dim dense_intermediate_size
        prefix_dense_intermediate_size feed_forward_size dim_ff""",
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim
        out_hidden_size projection_dim output_dim text_hidden_size true_hidden_size embedding_dim
        input_embedding_size output_embedding_size lru_width attention_hidden_size d_embed
        vision_output_dim projector_input_dim projector_output_dim projector_hidden_size
        pooler_hidden_size intra_bottleneck_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        expert_ffn_hidden_size moe_shared_expert_intermediate_size expert_intermediate_size
        share_expert_dim""",
    16: """head_dim d_kv d_head dim_head kv_channels global_head_dim kv_lora_rank q_lora_rank
        v_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim
        mamba_d_head mamba_head_dim attention_head_size swa_head_dim o_lora_rank mamba_headdim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size
        chunk_size mamba_chunk_size hidden_size_per_layer_input laurel_rank attention_window
        index_topk""",
    4: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads
        mamba_num_heads n_mamba_heads zero_expert_num""",
    2: """num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth
        num_decoder_layers num_encoder_layers num_attention_heads n_head n_heads num_heads
        attention_heads encoder_attention_heads decoder_attention_heads num_key_value_heads
        num_kv_heads kv_n_heads num_decoder_attention_heads num_encoder_attention_heads
        num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts linear_num_key_heads
        linear_num_value_heads linear_num_heads index_n_heads swa_num_attention_heads
        swa_num_key_value_heads o_groups""",
    1: """n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers
        attn_layer_offset expert_layer_offset""",
    0: "num_kv_shared_layers",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()}
SIZES |= {"attn_layer_period": 2, "full_attention_interval": 2}
# Where sizes depend on each other in a way of their own.
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
_IN_SECTIONS = """glm4v_text glm_ocr_text hunyuan_vl_text paddleocr_vl_text qwen2_5_omni_text
    qwen2_5_vl_text qwen2_vl_text"""
EXCEPTIONS = {name: {"rope_parameters": _SECTIONS} for name in _IN_SECTIONS.split()} | {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "esm": {"pad_token_id": 0, "mask_token_id": 3},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},
    "step3p5": {"sliding_window": 8},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type, **changes):
    """Of `changes`, those that this architecture has."""
    config = _shrunk(tf.AutoConfig.for_model(model_type))
    config.update({name: value for name, value in changes.items() if hasattr(config, name)})
    return config


def _shrunk(config):
    fields = {field.name: field for field in dataclasses.fields(config) if field.init}
    depth = getattr(config, "num_hidden_layers", None) if "num_hidden_layers" in fields else None
    values = {}
    for name, field in fields.items():
        value = vars(config).get(name)
        if isinstance(value, tf.PreTrainedConfig):
            values[name] = _shrunk(value).to_dict()
        elif name in SIZES and (type(value) is int or (value is None and _is_needed(name))):
            values[name] = SIZES[name]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            values[name] = _small_id(name, value)
        elif isinstance(value, list | tuple) and len(value) == depth and depth > 2:
            values[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif name.startswith("rope_param") and value:
            values[name] = _small_rotations(value)
        elif value not in (None, field.default) and not isinstance(value, list | tuple | int):
            values[name] = value
    return type(config)(**values | EXCEPTIONS.get(config.model_type, {}))


def _is_needed(name):
    return "expert" in name or name in ("head_dim", "num_key_value_heads", "vocab_size")


def _small_id(name, value):
    known = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    return known.get(name, 300 + value % 20 if isinstance(value, int) else value)


def _small_rotations(settings):
    return settings | {"mrope_section": [4, 2, 2]} if "mrope_section" in settings else settings


def tiny_model(auto, model_type, **changes):
    config = tiny_config(model_type, **changes)
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    if size > 3e7:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(config)
