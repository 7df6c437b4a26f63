"""Has transformers' `from_pretrained` load a quantised checkpoint into `QuantizedWeight`s.

Each quantised layer first gets empty parameters that match the checkpoint's own tensors, which
transformers fills as it would any others. They are then packed, one layer at a time.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.modeling_utils import load_state_dict
from transformers.pytorch_utils import Conv1D
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutegemm.quantized.foreign import METHODS, check_config, read_layer
from cutegemm.quantized.formats import check_dtype

NAME = "cutegemm"


def quantized_config(checkpoint: Any, **options: Any) -> Any:
    """Return the `config` with which `from_pretrained` loads a checkpoint's quantised layers.

    The arguments are `AutoConfig.from_pretrained`'s. No other load is affected.
    """
    config = AutoConfig.from_pretrained(checkpoint, **options)
    own = getattr(config, "quantization_config", None)
    if not (own := own or getattr(config.get_text_config(), "quantization_config", None)):
        raise ValueError(f"{checkpoint} is not quantised: load it, and call quantize_weights")
    check_config(own)
    config.quantization_config = {"quant_method": NAME, "checkpoint": own}
    return config


@register_quantization_config(NAME)
class Config(QuantizationConfigMixin):
    def __init__(self, checkpoint: dict[str, Any], quant_method: Any = NAME) -> None:
        self.checkpoint, self.quant_method = checkpoint, quant_method


@register_quantizer(NAME)
class Loader(HfQuantizer):
    requires_calibration = True  # which says that it only loads
    is_trainable = is_compileable = True
    quantization_config: Config

    def is_serializable(self, *options: Any, **keywords: Any) -> bool:
        return False

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        check_dtype(dtype)
        self.dtype = dtype
        return dtype

    def validate_environment(self, *args: Any, device_map: Any = None, **options: Any) -> None:
        places = {*device_map.values()} if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError("quantised weights cannot be offloaded: pass a device_map of GPUs")

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        method = METHODS[self.quantization_config.checkpoint["quant_method"]]
        self.parts: dict[str, list[str]] = {}
        for name, parts in _layers_in(options.get("checkpoint_files") or [], model).items():
            if not parts.keys() & method.marks:
                continue
            if not (layer := _linear_layer(model, name)):
                raise ValueError(
                    f"{name} has {', '.join(parts)} and is no linear layer of the model, as experts "
                    "and scaled activations are not: load the checkpoint with its own library"
                )
            parts.pop("bias", None)
            if unknown := parts.keys() - {*method.marks, *method.others}:
                raise ValueError(f"{name} has {', '.join(unknown)}, which cutegemm cannot read")
            module = model.get_submodule(layer)
            weight = module.weight.detach()
            del module.weight
            for part, like in parts.items():
                module.register_parameter(part, nn.Parameter(like, requires_grad=False))
            if "weight" not in parts:
                module.weight = weight  # for the model's own initialisers, and no parameter
            self.parts[layer] = [*parts]
        if not self.parts:
            raise ValueError(f"no layer of the checkpoint has any of {', '.join(method.marks)}")

    def _process_model_after_weight_loading(self, model: Any, **options: Any) -> None:
        for name, names in self.parts.items():
            layer = model.get_submodule(name)
            parts = {part: getattr(layer, part).detach() for part in names}
            for part in {*names, "weight"}:
                delattr(layer, part)
            is_linear = isinstance(layer, nn.Linear)
            shape = (layer.out_features, layer.in_features) if is_linear else (layer.nf, layer.nx)
            try:
                weight = read_layer(parts, self.quantization_config.checkpoint, shape, self.dtype)
            except (KeyError, TypeError, ValueError) as error:
                raise ValueError(f"cutegemm cannot read {name}: {error!r}") from error
            layer.weight = nn.Parameter(weight if is_linear else weight.T, requires_grad=False)


def _layers_in(files: list[str], model: nn.Module) -> dict[str, dict[str, Tensor]]:
    """Return the files' tensors, on the meta device, by module and as transformers renames them."""
    renamings = [x for x in get_model_conversion_mapping(model) if isinstance(x, WeightRenaming)]
    layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for file in files:
        for key, tensor in load_state_dict(file, map_location="meta").items():
            name, _, part = rename_source_key(key, renamings, [])[0].rpartition(".")
            layers[name][part] = tensor
    return layers


def _linear_layer(model: Any, name: str) -> str | None:
    """A checkpoint may be of the base model, and the model have a head, or the reverse."""
    prefix = f"{model.base_model_prefix}."
    for each in (name, prefix + name, name.removeprefix(prefix)):
        try:
            return each if isinstance(model.get_submodule(each), (nn.Linear, Conv1D)) else None
        except AttributeError:
            continue
    return None
