"""The models that are more than linear layers and attention: adapters, experts, convolutions."""

import importlib
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from cutegemm.bench.models.networks import SAMPLED_ROWS, Llama, Network, Step
from cutegemm.bench.models.workloads import GROUPED, OURS, Case

RANK = 16
MARK = 4.0  # in a token's embedding, at the numbers of the experts that it is to choose


class TrainedLayers(Network):
    """Layers with no table or head. A token's loss is its squared distance from a target."""

    trains = True

    def forward(self, *inputs: Any) -> Tensor:
        embeddings, targets = inputs
        hidden = self.model(inputs_embeds=embeddings, use_cache=False).last_hidden_state
        return (hidden.float() - targets).square().mean(-1)

    def step(self, case: Case) -> Step:
        self.model.set_input_embeddings(None)
        torch.manual_seed(1)
        embeddings = self._embeddings(case)
        return self._training(
            (embeddings, self._normal(*embeddings.shape)),
            lambda x: x[..., ::SAMPLED_ROWS, :] if x.dim() > 1 else x,
        )


class AdaptedLlama(TrainedLayers):
    """LoRA as transformers' Trainer runs it: peft's float32 adapters, under autocast."""

    family = "llama"

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        peft = importlib.import_module("peft")
        config = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
        peft.inject_adapter_in_model(config, self.model)
        for parameter in self.model.parameters():
            if parameter.requires_grad:  # B starts at zero, where a lost one would go unnoticed
                parameter.data = 0.02 * self._normal(*parameter.shape).float()

    def forward(self, *inputs: Any) -> Tensor:
        with torch.autocast(self.device, torch.bfloat16, enabled=self.dtype != torch.float32):
            return super().forward(*inputs)


class WithExperts(Network):
    """Each token is marked for experts that are drawn evenly, and the routers read the marks.

    With random routers, rounding would change some choices, and no two results would agree.
    """

    family = "qwen3_moe"

    def step(self, case: Case) -> Step:
        for layer in self.model.layers:
            router = layer.mlp.gate.weight.data
            router.copy_(torch.eye(*router.shape) / MARK)
        importlib.import_module("cutegemm.transformers")
        theirs = "batched_mm" if case.cached and self.contender != GROUPED else "grouped_mm"
        self.config._experts_implementation = OURS if self.contender == OURS else theirs
        return super().step(case)

    def _embeddings(self, case: Case) -> Tensor:
        embeddings, config = super()._embeddings(case), self.config
        draws = torch.rand(case.batch, case.tokens, config.num_experts, device=self.device)
        chosen = draws.topk(config.num_experts_per_tok).indices
        embeddings[..., : config.num_experts] = torch.zeros_like(draws).scatter(-1, chosen, MARK)
        return embeddings


class Experts(WithExperts, Llama):
    pass


class TrainedExperts(WithExperts, TrainedLayers):
    pass


class ResNet(Network):
    """In float16, with its channels last."""

    family = "resnet"
    auto_class = transformers.AutoModelForImageClassification

    def forward(self, *inputs: Any) -> Tensor:
        return self.model(*inputs).logits

    def step(self, case: Case) -> Step:
        torch.manual_seed(1)
        for layer in self.model.modules():
            if isinstance(layer, nn.BatchNorm2d):  # not the identity, and not growing with depth
                statistics: Any = layer.running_mean, layer.running_var, layer.weight.data
                for vector, mean in zip(statistics, (0.0, 1.0, 0.7), strict=True):
                    vector.copy_((mean + self._normal(len(vector)).float() / 8).bfloat16())
        dtype = torch.float32 if self.dtype == torch.float32 else torch.float16
        self.model.to(dtype, memory_format=torch.channels_last)
        torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
        images = self._normal(case.batch, case.tokens, case.tokens, 3).to(dtype)
        return self._inference(images.permute(0, 3, 1, 2))


VARIANTS = {
    "adapted llama": AdaptedLlama,
    "experts": Experts,
    "trained experts": TrainedExperts,
    "resnet": ResNet,
}
