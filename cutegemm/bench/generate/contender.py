"""One contender's copy of the model, in a process whose compilers' caches start empty."""

import os
import random
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from cutegemm import quantize_weights, torch_private
from cutegemm.bench.generate.results import Stalls
from cutegemm.bench.generate.workload import INDUCTOR, OURS, Workload
from cutegemm.transformers import compile_generate

CACHES = ("CUTEGEMM_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


class Contender:
    def __init__(self, workload: Workload, name: str, folder: Path) -> None:
        os.environ.update({variable: str(folder / name / variable) for variable in CACHES})
        self._workload, self._kernels = workload, folder / name / CACHES[0]
        self._on_gpu = workload.device == "cuda"
        config = transformers.AutoConfig.for_model("llama", **workload.config)
        torch.manual_seed(0)
        with torch.device(workload.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        self._model: Any = model.eval()
        self._options: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}
        if name == INDUCTOR:
            self._options["cache_implementation"] = "static"  # which compiles, with CUDA graphs
        else:
            if format := OURS[name]:
                quantize_weights(model, format)
            compile_generate(model)
        self._prompt = self._tokens(workload.prompt)

    def first_call(self) -> tuple[float, float]:
        """Return its seconds, and its logits' error against one eager pass over the same tokens."""
        new = self._workload.new
        seconds, output = self._call(
            self._prompt, new, return_dict_in_generate=True, output_logits=True
        )
        with torch.no_grad():
            exact = self._model(output.sequences[:, :-1], use_cache=False).logits[0, -new:].float()
        error = ((torch.cat(output.logits) - exact).norm() / exact.norm()).item()
        del output, exact
        if self._on_gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        return seconds, error

    def time(self) -> float:
        return self._call(self._prompt, self._workload.new)[0]

    def vary_lengths(self) -> Stalls:
        """Stop at the first call that needs a new graph, which could take minutes to compile."""
        workload, lengths, times = self._workload, random.Random(0), []
        kernels, graphs = self._count_compiled()
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                for _ in range(workload.calls):
                    prompt = self._tokens(lengths.randint(1, workload.longest))
                    times.append(self._call(prompt, workload.few)[0])
        except RuntimeError as error:
            if "fail_on_recompile" not in str(error):
                raise
            graphs -= 1
        now = self._count_compiled()
        return Stalls(len(times), now[0] - kernels, now[1] - graphs, max(times, default=None))

    def peak_bytes(self) -> int | None:
        """Since the first call, which `quantize_weights` and the check precede."""
        return torch.cuda.max_memory_allocated() if self._on_gpu else None

    def _count_compiled(self) -> tuple[int, int]:
        graphs = torch_private.dynamo_counters["stats"]["unique_graphs"]
        return len(list(self._kernels.rglob("*.o"))), graphs

    def _tokens(self, length: int) -> Tensor:
        seeded = torch.Generator().manual_seed(length)
        tokens = torch.randint(1, self._model.config.vocab_size, (1, length), generator=seeded)
        return tokens.to(self._workload.device)

    def _call(self, prompt: Tensor, new: int, **options: Any) -> tuple[float, Any]:
        options |= {"attention_mask": torch.ones_like(prompt), **self._options}
        start = time.perf_counter()
        output = self._model.generate(prompt, min_new_tokens=new, max_new_tokens=new, **options)
        if self._on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start, output
