"""Which cache holds each layer's keys and values."""

from dataclasses import dataclass
from math import lcm

from draftline.bundle.manifest import CacheShape
from draftline_export.models.network import Network


@dataclass(frozen=True)
class Caches:
    shapes: list[CacheShape]
    places: dict[int, tuple[int, int]]
    """For each layer that attends: its cache, and its place among that one's layers."""


def caches_by_shape(network: Network) -> Caches:
    owners: dict[tuple[int, int], list[int]] = {}
    places: dict[int, tuple[int, int]] = {}
    for layer, attention in network.attentions.items():
        if attention.shares is None:
            alike = owners.setdefault(shape := (attention.kv_heads, attention.head_dim), [])
            places[layer] = (list(owners).index(shape), len(alike))
            alike.append(layer)
        else:
            places[layer] = places[attention.shares]
    return Caches([CacheShape(len(layers), *shape) for shape, layers in owners.items()], places)


def one_cache(network: Network) -> list[CacheShape]:
    """For the graphs on stock operators: a shape that each layer's heads fit into."""
    if not (attentions := network.attentions.values()):
        return []
    kv_heads = lcm(*(attention.kv_heads for attention in attentions))
    return [CacheShape(len(attentions), kv_heads, max(a.head_dim for a in attentions))]
