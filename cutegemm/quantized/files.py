"""Saves and loads a `state_dict` that holds quantised weights, as one safetensors file."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor

from cutegemm.quantized import stored
from cutegemm.quantized.weight import QuantizedWeight, from_stored

PREFIX = "cutegemm:"  # of the key of a weight's header, in the file's metadata


def save_weights(state_dict: Mapping[str, Tensor], path: str | os.PathLike) -> None:
    """Write a new file. A tensor that has two names, as tied weights do, is written twice."""
    from safetensors.torch import save_file

    if os.path.lexists(path):
        raise FileExistsError(f"{path} exists: remove it, or pass another path")
    tensors, metadata = {}, {"format": "pt"}
    for name, tensor in state_dict.items():
        if isinstance(tensor, QuantizedWeight):
            parts, header = stored.write(tensor.to_codes(), tensor.encoding.transposed)
            tensors |= {f"{name}.{part}": x.cpu() for part, x in parts.items()}
            metadata[PREFIX + name] = header
        else:
            tensors[name] = tensor.detach().to("cpu", copy=True).contiguous()
    save_file(tensors, os.fspath(path), metadata)


def load_weights(path: str | os.PathLike, device: torch.device | str = "cpu") -> dict[str, Tensor]:
    """Return the `state_dict` that `save_weights` was given, on one device."""
    from safetensors import safe_open

    with safe_open(os.fspath(path), "pt") as file:
        keys, found = dict.fromkeys(file.keys(), True), {}
        for key, header in (file.metadata() or {}).items():
            if (name := key.removeprefix(PREFIX)) != key:
                own = [part for part in stored.PARTS if keys.pop(f"{name}.{part}", False)]
                parts = {part: file.get_tensor(f"{name}.{part}").to(device) for part in own}
                found[name] = from_stored(parts, header)
        return found | {key: file.get_tensor(key).to(device) for key in keys}
