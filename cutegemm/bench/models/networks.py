"""transformers' models with seeded weights, and one step of work on each."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from cutegemm.bench.models.workloads import Case

Step = Callable[[], dict[str, Tensor]]  # runs once on fixed inputs, and names what it computed
Compiler = Callable[[Callable[..., Tensor]], Callable[..., Tensor]]

SAMPLED_ROWS = 61  # one in so many of a large gradient is stored, for the comparison

_LLAMA_ARGUMENTS = inspect.signature(transformers.LlamaModel.forward).parameters
_CACHE = "cache" if "cache" in _LLAMA_ARGUMENTS else "past_key_values"  # renamed during version 5


class Network:
    """Every process, and every `dtype`, gets the same bfloat16 values as weights and inputs."""

    family: str
    auto_class: Any = transformers.AutoModel
    options: Mapping[str, Any] = {}  # of the model's constructor
    trains = False
    contender = ""  # for a model that has an implementation of its own for some

    def __init__(
        self, config: Mapping[str, Any], compiler: Compiler, dtype: torch.dtype, device: str
    ) -> None:
        self.dtype, self.device = dtype, device
        self.config = transformers.AutoConfig.for_model(self.family, **config)
        torch.manual_seed(0)
        with torch.device(device):
            self.model = self.auto_class.from_config(
                self.config, dtype=torch.bfloat16, **self.options
            )
        for name, parameter in self.model.named_parameters():
            if name.endswith("bias"):  # they start at zero, where a lost one would go unnoticed
                nn.init.normal_(parameter, std=0.02)
            parameter.data = parameter.data.to(dtype)
        self.model.train(self.trains)
        self.compiled = compiler(self.forward)

    def forward(self, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def step(self, case: Case) -> Step:
        raise NotImplementedError

    def _tokens(self, *shape: int) -> Tensor:
        torch.manual_seed(1)
        return torch.randint(self.config.vocab_size, shape, device=self.device)

    def _embeddings(self, case: Case) -> Tensor:
        return self._normal(case.batch, case.tokens, self.config.hidden_size)

    def _inference(self, *inputs: Any) -> Step:
        return torch.no_grad()(lambda: {"output": self.compiled(*inputs)})

    def _training(self, inputs: tuple[Tensor, ...], sample: Callable[[Tensor], Tensor]) -> Step:
        """Make a step with AdamW. It returns the losses, and a sample of each gradient."""
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        # At a rate of zero the update costs the same, and every step sees the same weights.
        optimizer = torch.optim.AdamW(
            trained.values(), lr=0.0, fused=True, capturable=self.device == "cuda"
        )

        def train() -> dict[str, Tensor]:
            optimizer.zero_grad()
            losses = self.compiled(*inputs)
            losses.mean().backward()
            if self.dtype != torch.float32:  # the reference needs no optimiser's state
                optimizer.step()
            gradients: dict[str, Any] = {name: p.grad for name, p in trained.items()}
            # The error of a single number is too much a matter of luck to be compared.
            output = {"output": losses.detach()} if losses.dim() else {}
            return output | {name: sample(x) for name, x in gradients.items()}

        return train

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device).to(self.dtype)


class Gpt2(Network):
    family = "gpt2"
    auto_class = transformers.AutoModelForCausalLM
    trains = True

    def forward(self, *inputs: Any) -> Tensor:
        """Each token's loss."""
        tokens, targets = inputs
        logits = self.model(tokens, use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")

    def step(self, case: Case) -> Step:
        tokens, targets = (part.clone() for part in self._tokens(2, case.batch, case.tokens))
        return self._training((tokens, targets), lambda gradient: gradient)


class TrainedLlama(Network):
    """Some layers and the head, with transformers' own loss."""

    family = "llama"
    auto_class = transformers.AutoModelForCausalLM
    trains = True

    def forward(self, *inputs: Any) -> Tensor:
        embeddings, labels = inputs
        return self.model(inputs_embeds=embeddings, labels=labels, use_cache=False).loss

    def step(self, case: Case) -> Step:
        self.model.set_input_embeddings(None)
        labels = self._tokens(case.batch, case.tokens)
        embeddings = self._normal(*labels.shape, self.config.hidden_size)
        return self._training(
            (embeddings, labels), lambda x: x[::SAMPLED_ROWS] if x.dim() == 2 else x
        )


class _Cache:
    """Keys and values that a step fills to the last place, so that a replay repeats the step.

    transformers' StaticCache moves on with every call.
    """

    def __init__(self, keys: list[Tensor], values: list[Tensor], places: Tensor) -> None:
        self.keys, self.values, self.places = keys, values, places

    def get_seq_length(self, layer: int = 0) -> int:
        return self.keys[layer].shape[2] - len(self.places)

    get_query_offset = get_seq_length

    def get_mask_sizes(self, queries: Any, layer: int) -> tuple[int, int]:
        return self.keys[layer].shape[2], 0

    def update(
        self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.keys[layer][:, :, self.places] = keys
        self.values[layer][:, :, self.places] = values
        return self.keys[layer], self.values[layer]


class Llama(Network):
    family = "llama"

    def forward(self, *inputs: Any) -> Tensor:
        embeddings, cache = inputs
        return self.model(
            inputs_embeds=embeddings, position_ids=cache.places[None], **{_CACHE: cache}
        ).last_hidden_state

    def step(self, case: Case) -> Step:
        config, length = self.config, case.cached + case.tokens
        shape = case.batch, config.num_key_value_heads, length, config.head_dim
        torch.manual_seed(1)
        keys, values = (
            [self._normal(*shape) for _ in range(config.num_hidden_layers)] for _ in "kv"
        )
        cache = _Cache(keys, values, torch.arange(case.cached, length, device=self.device))
        return self._inference(self._embeddings(case), cache)


class Bert(Network):
    family = "bert"
    options: Mapping[str, Any] = {"add_pooling_layer": False}

    def forward(self, *inputs: Any) -> Tensor:
        return self.model(*inputs).last_hidden_state

    def step(self, case: Case) -> Step:
        tokens = self._tokens(case.batch, case.tokens)
        torch._dynamo.mark_dynamic(tokens, 1)  # one compilation serves every length
        return self._inference(tokens)


NETWORKS = {"gpt2": Gpt2, "llama": Llama, "trained llama": TrainedLlama, "bert": Bert}
