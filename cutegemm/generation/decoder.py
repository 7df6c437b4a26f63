"""Computes the next token's logits: eagerly for a prompt, and then by one CUDA graph.

It works on a twin of the model, which shares the weights. One decoder layer is compiled, for all
that are like it, and the graph is captured around the whole step, so a replay checks no guard.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from cutegemm.generation.cache import NAME, LayerCache, Places
from cutegemm.gpu import missing_gpu
from cutegemm.ops.product import INPUT_DTYPES
from cutegemm.twins import twin_of
from cutegemm.warming import warm_up_model

LEAST_CAPACITY = 1024  # tokens. A cache grows by doubling.
LAYER_TYPES = {"full_attention", "sliding_attention"}


class Unserved(Exception):
    """A model or a call that needs transformers' own loop, and why."""


def check_model(model: Any) -> None:
    """Raise unless keys and values are all that the model's layers remember."""
    config = model.config
    kinds = set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES
    rope = repr(getattr(config, "rope_parameters", None))
    faults = {
        "it is no decoder of text alone": config.is_encoder_decoder
        or getattr(config, "add_cross_attention", False)
        or config.get_text_config() is not config,
        "its attention cannot be replaced": not model.is_backend_compatible(),
        "transformers does not compile it": not model._can_compile_fullgraph,
        "it has state beside keys and values": kinds or getattr(model, "_is_stateful", False),
        "it takes no position_ids": "position_ids" not in _parameters(model),
        "its rotary embedding changes with the length": "'dynamic'" in rope or "'longrope'" in rope,
        "its layers are not in one list": _layers(model) is None,
        "it is on several devices": len({x.device for x in model.parameters()}) > 1,
        f"it is {model.dtype}, not bfloat16 or float16": model.dtype not in INPUT_DTYPES,
    }
    if reason := next((reason for reason, holds in faults.items() if holds), None):
        raise Unserved(reason)


def _parameters(model: nn.Module) -> Any:
    return inspect.signature(model.forward).parameters


def _layers(model: Any) -> nn.ModuleList | None:
    lists = (x for x in model.modules() if isinstance(x, nn.ModuleList) and len(x))
    found = [x for x in lists if all(isinstance(y, GradientCheckpointingLayer) for y in x)]
    return found[0] if len(found) == 1 else None


def run_layer(layer: nn.Module, arguments: tuple, keywords: dict[str, Any]) -> Any:
    return type(layer).forward(layer, *arguments, **keywords)


class Decoder:
    def __init__(self, model: Any, compiled_layer: Callable) -> None:
        """`compiled_layer` is `run_layer`, compiled."""
        self._compiled_layer, self._places, self._device = compiled_layer, Places(), model.device
        self._keywords: dict[str, Any] = {"use_cache": False, "return_dict": True}
        self._keywords |= {"logits_to_keep": 1} if "logits_to_keep" in _parameters(model) else {}
        self._has_kernels = self._device.type == "cuda" and not missing_gpu(
            index=self._device.index
        )
        self._model, self._caches = self._twin(model, self._places)
        self._shape, self._in_step = (0, 0), False
        for layer in _layers(self._model) or ():
            if "forward" not in vars(layer):  # or a hook has taken its place, and it stays eager
                layer.forward = functools.partial(self._run_layer, layer)
        if self._has_kernels:
            self.warm_up(model)

    def warm_up(self, model: nn.Module) -> int:
        """Compile the kernels for prompts of any size. One layer of each kind is traced."""
        places = Places()
        twin = self._twin(model, places)[0]
        layers: Any = _layers(twin)
        kinds = [(repr(x), [(type(p), p.dtype) for p in x.parameters()]) for x in layers]
        for i in reversed(range(len(layers))):
            if kinds[i] in kinds[:i]:
                del layers[i]

        def prefill(tokens: Tensor) -> Tensor:
            places.capacity, places.rows, places.sequences = tokens.shape[1], tokens, tokens[:, :1]
            places.lengths = tokens.new_ones(tokens.shape[0], dtype=torch.int32)
            return twin(input_ids=tokens, position_ids=tokens, **self._keywords).logits

        return warm_up_model(prefill, torch.ones(2, 3, dtype=torch.long, device=self._device))

    def prefill(self, tokens: Tensor, mask: Tensor, positions: Tensor, most: int) -> Tensor:
        """Start sequences that are padded on the left, and will have at most `most` tokens."""
        tokens, mask, positions = (x.to(self._device) for x in (tokens, mask, positions))
        if len(tokens) != self._shape[0] or most > self._shape[1]:
            self._resize(len(tokens), max(1 << (most - 1).bit_length(), LEAST_CAPACITY))
        places, counts = self._places, mask.cumsum(1)
        places.rows = torch.where(mask, counts - 1, places.capacity - 1)
        places.lengths = counts[:, -1].int()
        torch.stack((counts[:, -1:], positions[:, -1:].long() + 1), out=self._counters)
        logits = self._forward(tokens, positions)
        if self._has_kernels and self._graph is None:
            self._capture()
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Append a token to each sequence. The next step overwrites the result."""
        self._tokens.copy_(tokens[:, None])
        if self._graph is None:
            self._logits = self._decode()
        else:
            self._graph.replay()
        self._counters += 1
        return self._logits

    def _resize(self, batch: int, capacity: int) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None
        for cache in self._caches:
            cache.tensors.clear()
        self._shape, self._places.capacity = (batch, capacity), capacity
        self._places.sequences = torch.arange(batch, device=self._device)[:, None].clone()
        self._tokens = torch.zeros(batch, 1, dtype=torch.long, device=self._device)
        self._counters = self._tokens.new_zeros(2, batch, 1)  # the next token's row and position

    def _capture(self) -> None:
        """The run that compiles writes only to rows that the next step writes again."""
        with torch.cuda.device(self._device):
            stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._decode()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self._logits = self._decode()
        self._graph = graph

    def _decode(self) -> Tensor:
        rows, positions = (x.detach() for x in self._counters)
        self._places.rows, self._places.lengths = rows, (rows[:, 0] + 1).int()
        self._in_step = True
        try:
            return self._forward(self._tokens, positions)
        finally:
            self._in_step = False

    def _forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self._model(input_ids=tokens, position_ids=positions, **self._keywords).logits[:, -1]

    def _run_layer(self, layer: nn.Module, *arguments: Any, **keywords: Any) -> Any:
        return (self._compiled_layer if self._in_step else run_layer)(layer, arguments, keywords)

    @staticmethod
    def _twin(model: Any, places: Places) -> tuple[Any, list[LayerCache]]:
        twin = twin_of(model, vars(model).get("generate"))
        twin.config._attn_implementation = NAME
        caches = []
        for module in twin.modules():
            if hasattr(module, "layer_idx") or hasattr(module, "is_causal"):
                caches.append(LayerCache(places))
                module.cutegemm_cache = caches[-1]
        return twin, caches
