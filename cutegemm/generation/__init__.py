"""`compile_generate`, for transformers' language models. docs/generate.md is its manual.

transformers still reads the arguments of `generate`, and hands over where its own `loop` would
start. That asks a `decoder` for logits, whose attention keeps a `cache`.
"""

import functools
import inspect
import operator
import threading
import warnings
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from cutegemm.generation.decoder import Decoder, Unserved, check_model, run_layer
from cutegemm.generation.loop import decode, read_call
from cutegemm.twins import with_own_code

Model = TypeVar("Model", bound=nn.Module)

# With any of these arguments, `generate` is transformers' own.
LEFT = ("assistant_model", "synced_gpus", "custom_generate", "past_key_values", "cache")


def compile_generate(model: Model) -> Model:
    """Make `model.generate` use a static cache, cutegemm's backend and a CUDA graph.

    The first call compiles. Nothing else of the model changes, and `del model.generate` undoes it.
    A call that is neither greedy decoding nor sampling runs as before, with a warning.
    """
    if not (isinstance(model, PreTrainedModel) and isinstance(model, GenerationMixin)):
        raise TypeError(
            f"model is a {type(model).__name__}: pass a model of transformers that generates, such "
            "as AutoModelForCausalLM's, and do not compile it first"
        )
    try:
        check_model(model)
    except Unserved as reason:
        raise ValueError(f"compile_generate cannot take this model: {reason}") from None
    vars(model)["generate"] = Generate(model)
    return model


class Generate:
    """A model's `generate`. Calls take turns, since they share a cache."""

    def __init__(self, model: Any) -> None:
        self._model, self._turn = model, threading.Lock()
        self._compiled_layer = torch.compile(with_own_code(run_layer), backend="cutegemm")
        self._decoder: Decoder | None = None
        self._state: tuple[list, list[int]] = [], []

    def __reduce__(self) -> tuple:
        """A copy or a pickle of the model compiles for itself."""
        return Generate, (self._model,)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        own = functools.partial(type(self._model).generate, self._model)
        names = list(inspect.signature(GenerationMixin.generate).parameters)[1:]
        try:
            return own(
                **self._hand_over(dict(**dict(zip(names, arguments, strict=False)), **keywords))
            )
        except Unserved as reason:
            warnings.warn(f"cutegemm leaves this call to transformers: {reason}", stacklevel=2)
        return own(*arguments, **keywords)

    def _hand_over(self, given: dict[str, Any]) -> dict[str, Any]:
        """transformers gives a loop of the caller's neither the streamer nor the tokenizer."""

        def setting(name: str) -> Any:
            configs = given.get("generation_config"), self._model.generation_config
            found = (getattr(config, name, None) for config in configs)
            return given.get(name, next(filter(None, found), None))

        for name in (*LEFT, "token_healing"):
            if setting(name) is not None and setting(name) is not False:
                raise Unserved(f"it has {name}")
        if (cache := setting("cache_implementation")) == "static":
            given["cache_implementation"] = "dynamic"  # which stays empty, and leaves no trace
        elif cache not in (None, "dynamic"):
            raise Unserved(f"its cache_implementation is {cache!r}")
        if (strings := setting("stop_strings")) and (tokenizer := given.get("tokenizer")):
            others = given.get("stopping_criteria") or ()
            criteria = StoppingCriteriaList([*others, StopStringCriteria(tokenizer, strings)])
            given |= {"stopping_criteria": criteria, "stop_strings": None}
        streamer = given.pop("streamer", None)

        def loop(_: Any, input_ids: Tensor, **keywords: Any) -> Any:
            return self._generate(input_ids, streamer, **keywords)

        return given | {"custom_generate": loop}

    def _generate(
        self,
        tokens: Tensor,
        streamer: Any,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **keywords: Any,
    ) -> Any:
        config = generation_config
        mask, positions = read_call(tokens, config, keywords)
        if self._model.training or torch.is_autocast_enabled(self._model.device.type):
            raise Unserved(
                "the model is training, or autocast is on: call model.eval(), without it"
            )
        # The cache outlives this call, and the next may not be in inference mode.
        with self._turn, torch.inference_mode(False), torch.no_grad():
            decoder = self._current_decoder()
            logits = decoder.prefill(tokens, mask, positions, config.max_length)
            return decode(
                decoder, logits, tokens, logits_processor, stopping_criteria, config, streamer
            )

    def _current_decoder(self) -> Decoder:
        """Start again if a weight has moved, or any attribute of a module has been replaced."""
        objects, addresses = _state_of(self._model)
        is_same = len(objects) == len(self._state[0]) and addresses == self._state[1]
        if not (self._decoder and is_same and all(map(operator.is_, objects, self._state[0]))):
            self._decoder, self._state = None, (objects, addresses)
            check_model(self._model)
            self._decoder = Decoder(self._model, self._compiled_layer)
        return self._decoder


def _state_of(model: Any) -> tuple[list, list[int]]:
    """List the modules' classes, attributes, parameters and hooks, and the tensors' addresses."""
    objects: list[Any] = [*vars(model.config).values()]
    for module in model.modules():
        objects.append(type(module))
        for x in vars(module).values():
            objects += x.values() if isinstance(x, dict) else (x,)
    return objects, [address for x in objects if isinstance(x, Tensor) for address in _addresses(x)]


def _addresses(x: Tensor) -> list[int]:
    """A subclass, such as a quantised weight, keeps its memory in attributes."""
    inner = [each for each in vars(x).values() if isinstance(each, Tensor)]
    return [each.data_ptr() for each in inner or [x]]
