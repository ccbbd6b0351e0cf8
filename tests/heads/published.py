"""Tiny random heads, with the tensor names, config keys and files that their projects publish."""

import json

import torch
from safetensors.torch import save_file

from support.tiny import VOCAB_SIZE

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 64, 96, 4, 2, 16
TARGET_LAYERS = 8
THETA, EPSILON = 5000.0, 1e-5
BLOCK, RANK, MASK, BLOCK_TAPS = 5, 32, 9, [0, 3, 6]
DRAFT_VOCABULARY = torch.arange(0, VOCAB_SIZE, 2)
LAYER = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD_DIM,
    "hidden_act": "silu",
    "max_position_embeddings": 512,
    "rms_norm_eps": EPSILON,
    "rope_theta": THETA,
}
TARGET = {
    "family": "qwen2",
    "num_hidden_layers": TARGET_LAYERS,
    "intermediate_size": INNER,
    "rms_norm_eps": EPSILON,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
}


def random_tensors(shapes):
    generator, tensors = torch.Generator().manual_seed(len(shapes)), {}
    for name, shape in shapes.items():
        values = torch.randn(shape, generator=generator)
        gain = 3 if name.startswith(("lm_head", "embed", "markov")) else 1
        tensors[name] = 1 + 0.3 * values if "norm" in name else values * gain * shape[-1] ** -0.5
    return tensors


def layer_shapes(prefix, *, inputs=HIDDEN, biases=False, head_norms=False, inner=INNER):
    shapes = {
        "input_layernorm.weight": (HIDDEN,),
        "post_attention_layernorm.weight": (HIDDEN,),
        "self_attn.o_proj.weight": (HIDDEN, HEADS * HEAD_DIM),
        "mlp.gate_proj.weight": (inner, HIDDEN),
        "mlp.up_proj.weight": (inner, HIDDEN),
        "mlp.down_proj.weight": (HIDDEN, inner),
    }
    for name, heads in zip("qkv", (HEADS, KV_HEADS, KV_HEADS), strict=True):
        shapes[f"self_attn.{name}_proj.weight"] = (heads * HEAD_DIM, inputs)
        if biases:
            shapes[f"self_attn.{name}_proj.bias"] = (heads * HEAD_DIM,)
        if head_norms and name != "v":
            shapes[f"self_attn.{name}_norm.weight"] = (HEAD_DIM,)
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def save(folder, config, tensors, file="model.safetensors"):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith(".safetensors") else torch.save)(tensors, folder / file)
    return tensors


def medusa(folder, *, layers=1, own_outputs=True, prefix="", file="medusa_lm_head.pt"):
    """FasterDecoding's. As there, the config understates the number of heads."""
    shapes = {}
    for head in range(3):
        for layer in range(layers):
            shapes[f"{head}.{layer}.linear.weight"] = (HIDDEN, HIDDEN)
            shapes[f"{head}.{layer}.linear.bias"] = (HIDDEN,)
        if own_outputs:
            shapes[f"{head}.{layers}.weight"] = (VOCAB_SIZE, HIDDEN)
    tensors = random_tensors(shapes)
    config = {"medusa_num_heads": 2, "medusa_num_layers": layers}
    save(folder, config, {prefix + name: tensor for name, tensor in tensors.items()}, file)
    return tensors


def mimo_module(inner):
    prefix = "model.mtp_layers.0"
    shapes = layer_shapes(prefix, biases=True, inner=inner)
    shapes[f"{prefix}.input_proj.weight"] = (HIDDEN, 2 * HIDDEN)
    for norm in ("token_layernorm", "hidden_layernorm", "final_layernorm"):
        shapes[f"{prefix}.{norm}.weight"] = (HIDDEN,)
    return random_tensors(shapes)


def eagle3(folder):
    """SafeAILab's, with a draft vocabulary and no embedding."""
    size = len(DRAFT_VOCABULARY)
    tensors = random_tensors(_eagle3_shapes("midlayer", 3, size))
    tensors["d2t"] = DRAFT_VOCABULARY - torch.arange(size)
    tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), DRAFT_VOCABULARY)
    config = LAYER | {"model_type": "llama", "num_hidden_layers": 1, "draft_vocab_size": size}
    return save(folder, config, tensors, "pytorch_model.bin")


def sharded_eagle3(folder):
    tensors = eagle3(folder)
    (folder / "pytorch_model.bin").unlink()
    files = {name: f"pytorch_model-{index % 2}.bin" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        torch.save({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    return tensors


def deepspec_eagle3(folder):
    shapes = _eagle3_shapes("layers.0", len(BLOCK_TAPS), VOCAB_SIZE, head_norms=True)
    shapes["embed_tokens.weight"] = (VOCAB_SIZE, HIDDEN)
    config = {"model_type": "qwen3", "num_hidden_layers": 1, "target_layer_ids": BLOCK_TAPS}
    return save(folder, LAYER | config, random_tensors(shapes))


def dspark(folder):
    """DeepSpec's, with its own embedding and output matrix."""
    shapes = _block_shapes() | {
        "embed_tokens.weight": (VOCAB_SIZE, HIDDEN),
        "lm_head.weight": (VOCAB_SIZE, HIDDEN),
        "markov_head.markov_w1.weight": (VOCAB_SIZE, RANK),
        "markov_head.markov_w2.weight": (VOCAB_SIZE, RANK),
        "confidence_head.proj.weight": (1, HIDDEN + RANK),
        "confidence_head.proj.bias": (1,),
    }
    config = {
        "mask_token_id": MASK,
        "target_layer_ids": BLOCK_TAPS,
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }
    return save(folder, _block_config() | config, random_tensors(shapes))


def dflash(folder):
    """z-lab's, which borrows the target's embedding and output matrix."""
    section = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": BLOCK_TAPS}}
    return save(folder, _block_config() | section, random_tensors(_block_shapes()))


def _eagle3_shapes(layer, taps, outputs, **options):
    return layer_shapes(layer, inputs=2 * HIDDEN, **options) | {
        f"{layer}.hidden_norm.weight": (HIDDEN,),
        "fc.weight": (HIDDEN, taps * HIDDEN),
        "norm.weight": (HIDDEN,),
        "lm_head.weight": (outputs, HIDDEN),
    }


def _block_shapes():
    return {
        **layer_shapes("layers.0", head_norms=True),
        **layer_shapes("layers.1", head_norms=True),
        "fc.weight": (HIDDEN, len(BLOCK_TAPS) * HIDDEN),
        "hidden_norm.weight": (HIDDEN,),
        "norm.weight": (HIDDEN,),
    }


def _block_config():
    sizes = {"num_hidden_layers": 2, "num_target_layers": TARGET_LAYERS, "block_size": BLOCK}
    return LAYER | sizes | {"model_type": "qwen3"}
