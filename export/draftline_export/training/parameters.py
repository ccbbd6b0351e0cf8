"""Moves a network's weights between a checkpoint's tensors and the torch operators'."""

from collections.abc import Collection, Iterator, Mapping

import torch

from draftline_export.checkpoints.checkpoint import TensorReader
from draftline_export.checkpoints.tensors import Tensor
from draftline_export.models.network import Network
from draftline_export.training.compute import Array, Compute
from draftline_export.training.operators import bias_name


def stacks(network: Network) -> Iterator[tuple[str, tuple[Tensor, ...]]]:
    """Each of the operators' weights, and the tensors that it is stacked from."""
    for matrix in network.matrices:
        yield matrix.name, matrix.parts
        if matrix.biases:
            yield bias_name(matrix), matrix.biases
    for norm in network.norms:
        yield norm.weight.name, (norm.weight,)


def load_weights(
    network: Network, reader: TensorReader, compute: Compute, trained: Collection[str] = ()
) -> dict[str, Array]:
    return {
        name: place(torch.from_numpy(reader.read(*parts)), compute, name in trained)
        for name, parts in stacks(network)
    }


def place(weight: Array, compute: Compute, trained: bool) -> Array:
    """A frozen matrix is kept as it will be multiplied."""
    dtype = torch.float32 if trained or weight.dim() == 1 else compute.dtype
    return weight.to(compute.device, dtype).requires_grad_(trained)


def unstack(network: Network, weights: Mapping[str, Array]) -> dict[str, Array]:
    """The checkpoint's tensors, for those of the network's weights that are given."""
    return {
        part.name: piece / part.scale
        for name, parts in stacks(network)
        if name in weights
        for part, piece in zip(parts, weights[name].split([p.shape[0] for p in parts]), strict=True)
    }
