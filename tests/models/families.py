"""One tiny checkpoint for each family, with every feature that its config can turn on."""

import json

import numpy as np
from safetensors.torch import load_file, save_file

from draftline.backends.reference_run import sequence_logits
from draftline.bundle.reference import log_softmax, mean_kl
from heads.published import mimo_module
from support.bundles import open_parts
from support.tiny import LLAMA, edit_json, plain_int4_logits, write_checkpoint

WINDOW = 8
TOKENS = np.random.default_rng(0).integers(3, 320, 500).tolist()
LONG_ROPE = {
    "short_factor": np.linspace(1, 3, 24).tolist(),
    "long_factor": np.linspace(2, 30, 24).tolist(),
}
_GEMMA = {
    "head_dim": 256,
    "query_pre_attn_scalar": 20,
    "sliding_window": WINDOW,
    "layer_types": ["sliding_attention", "full_attention"],
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    },
}
_UPPER_WINDOW = {"use_sliding_window": True, "sliding_window": WINDOW, "max_window_layers": 1}
FAMILIES = {
    "llama2": {
        "family": "llama",
        "num_key_value_heads": 4,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "llama3": {
        "family": "llama",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "mistral": {"family": "mistral", "sliding_window": WINDOW, "head_dim": 32},
    "qwen2": {"family": "qwen2", **_UPPER_WINDOW},
    "qwen3": {
        "family": "qwen3",
        "head_dim": 32,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 128,
        },
    },
    "phi3": {"family": "phi3", "sliding_window": WINDOW, "pad_token_id": 0},
    "phi4-mini": {
        "family": "phi3",
        "hidden_size": 128,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "pad_token_id": 0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 512,
        "rope_parameters": {"rope_type": "longrope", "partial_rotary_factor": 0.75, **LONG_ROPE},
    },
    "gemma3": {"family": "gemma3_text", **_GEMMA},
    "granite": {
        "family": "granite",
        "tie_word_embeddings": True,
        "attention_bias": True,
        "attention_multiplier": 0.2,
        "embedding_multiplier": 1.5,
        "residual_multiplier": 2.2,
        "logits_scaling": 0.8,
    },
    "smollm3": {
        "family": "smollm3",
        "pad_token_id": 0,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": WINDOW,
    },
}


def write_family(folder, name, **overrides):
    settings = json.loads(json.dumps(FAMILIES[name]))  # transformers edits what it is given
    return write_checkpoint(folder, **(settings | overrides))


def edit_tensors(folder, change):
    """`change` edits the checkpoint's dictionary of tensors in place."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def turn_into_mimo(qwen2):
    """Returns the tensors of the MTP module that it adds."""
    edit_json(
        qwen2 / "config.json",
        model_type="mimo",
        architectures=["MiMoForCausalLM"],
        auto_map={"AutoModelForCausalLM": "modeling_mimo.MiMoForCausalLM"},
        attention_bias=True,
        num_nextn_predict_layers=1,
        use_mrope=False,
    )
    module = mimo_module(json.loads((qwen2 / "config.json").read_text())["intermediate_size"])
    edit_tensors(qwen2, lambda tensors: tensors.update(module))
    return module


def gemma_with_vision():
    """Overrides for `write_checkpoint`."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "image_size": 28, "patch_size": 14}
    return {
        "family": "gemma3",
        "text_config": json.loads(json.dumps(LLAMA | _GEMMA | {"tie_word_embeddings": True})),
        "vision_config": {"num_hidden_layers": 1, "num_attention_heads": 1, **sizes},
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": True,
    }


def bundle_logits(bundle, tokens=TOKENS, first=0):
    loaded = open_parts(bundle, threads=1)
    with loaded.pipeline:
        return sequence_logits(loaded.backends["target"], tokens, first)


def assert_close(actual, expected, share=1e-3):
    """No logit is further off than this share of the logits' spread."""
    assert np.abs(actual - expected).max() <= share * expected.std()


def int4_limit(source, expected, first=0):
    """Rounding hurts some random models far more than others, so each has its own limit."""
    rounded = plain_int4_logits(source, TOKENS)
    return 1.3 * mean_kl(log_softmax(expected[first:]), log_softmax(rounded[first:]))
