"""Each method in plain torch, with no cache and none of Draftline's code.

Each takes the text so far and the tokens drafted after it, and returns the next draft's logits and,
if it has one, its confidence.
"""

from functools import cache

import torch
import transformers
from torch.nn.functional import linear, silu

from heads.published import BLOCK, BLOCK_TAPS, EPSILON, HEAD_DIM, HEADS, MASK, TARGET_LAYERS, THETA


class Target:
    def __init__(self, folder):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model.requires_grad_(False)
        self.embedding = self.model.model.embed_tokens.weight
        self.output = self.model.lm_head.weight
        self.norm = self.model.model.norm
        self.model.model.norm = torch.nn.Identity()  # or the last state would be normalized
        self.states = cache(self._states)

    def _states(self, tokens):
        """Entering each layer, and leaving the last, for all but the newest token."""
        result = self.model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
        return [states[0] for states in result.hidden_states]


class Weights:
    def __init__(self, tensors, prefix=""):
        self.tensors, self.prefix = tensors, prefix

    def under(self, name):
        return Weights(self.tensors, f"{self.prefix}{name}.")

    def get(self, name, default=None):
        return self.tensors.get(self.prefix + name, default)

    def linear(self, name, x):
        return linear(x, self.get(f"{name}.weight"), self.get(f"{name}.bias"))

    def norm(self, name, x):
        return self.get(f"{name}.weight") * x / (x.square().mean(-1, keepdim=True) + EPSILON).sqrt()

    def attend(self, queries, context, causal=True):
        """The queries are the context's last rows."""
        w, positions = self.under("self_attn"), torch.arange(len(context))

        def split(name, x):
            x = w.linear(f"{name}_proj", x).unflatten(-1, (-1, HEAD_DIM))
            if w.get(f"{name}_norm.weight") is not None:
                x = w.norm(f"{name}_norm", x)
            return x.repeat_interleave(HEADS // x.shape[1], 1)

        own = positions[-len(queries) :]
        q, k = rotate(split("q", queries), own), rotate(split("k", context), positions)
        scores = torch.einsum("qhd,khd->hqk", q, k) / HEAD_DIM**0.5
        if causal:
            scores = scores.masked_fill(positions > own[:, None], -torch.inf)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1), split("v", context))
        return w.linear("o_proj", mixed.flatten(1))

    def feed_forward(self, x):
        y = self.norm("post_attention_layernorm", x)
        gated = silu(self.linear("mlp.gate_proj", y)) * self.linear("mlp.up_proj", y)
        return x + self.linear("mlp.down_proj", gated)


def rotate(x, positions):
    angles = positions[:, None, None] / THETA ** (torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
    turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def medusa(w, target, text, drafts):
    w, x = w.under(len(drafts)), target.norm(target.states(text)[-1][-1])
    layer = 0
    while w.get(f"{layer}.linear.weight") is not None:
        x, layer = x + silu(w.linear(f"{layer}.linear", x)), layer + 1
    return linear(x, w.get(f"{layer}.weight", target.output)), None


def mtp(w, target, text, drafts):
    w, states, tokens = w.under("model.mtp_layers.0"), target.states(text)[-1], [*text[1:], *drafts]
    while len(states) <= len(tokens):
        embedded = w.norm("token_layernorm", target.embedding[tokens[: len(states)]])
        x = w.linear("input_proj", torch.cat([w.norm("hidden_layernorm", states), embedded], -1))
        y = w.norm("input_layernorm", x)
        x = w.norm("final_layernorm", w.feed_forward(x + w.attend(y, y)))
        states = torch.cat([states, x[-1:]])
    return linear(states[-1], target.output), None


def eagle3(w, target, text, drafts):
    original = w.get("midlayer.hidden_norm.weight") is not None
    layer = w.under("midlayer" if original else "layers.0")
    taps = [2, TARGET_LAYERS // 2, TARGET_LAYERS - 3] if original else [i + 1 for i in BLOCK_TAPS]
    g = w.linear("fc", torch.cat([target.states(text)[tap] for tap in taps], -1))
    embedded = w.get("embed_tokens.weight", target.embedding)[[*text[1:], *drafts]]
    while len(g) <= len(embedded):
        parts = [layer.norm("input_layernorm", embedded[: len(g)]), layer.norm("hidden_norm", g)]
        y = torch.cat(parts, -1)
        g = torch.cat([g, layer.feed_forward(g + layer.attend(y, y))[-1:]])
    logits = w.linear("lm_head", w.norm("norm", g[-1]))
    if not original:
        return logits, None
    ids = torch.arange(len(logits)) + w.get("d2t")
    return torch.full((len(target.output),), -torch.inf).index_copy(0, ids, logits), None


def block_states(w, target, text):
    tapped = torch.cat([target.states(text)[layer + 1] for layer in BLOCK_TAPS], -1)
    context = w.norm("hidden_norm", w.linear("fc", tapped))
    x = w.get("embed_tokens.weight", target.embedding)[[text[-1]] + [MASK] * (BLOCK - 1)]
    for layer in (w.under("layers.0"), w.under("layers.1")):
        y = layer.norm("input_layernorm", x)
        x = layer.feed_forward(x + layer.attend(y, torch.cat([context, y]), causal=False))
    return w.norm("norm", x)


def dflash(w, target, text, drafts):
    return linear(block_states(w, target, text)[len(drafts) + 1], target.output), None


def dspark(w, target, text, drafts):
    x = block_states(w, target, text)[len(drafts)]
    before = w.get("markov_head.markov_w1.weight")[[*text, *drafts][-1]]
    logits = w.linear("lm_head", x) + w.linear("markov_head.markov_w2", before)
    return logits, w.linear("confidence_head.proj", torch.cat([x, before])).sigmoid().item()
