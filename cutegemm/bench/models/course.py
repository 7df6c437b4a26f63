"""Train a small GPT-2 on real text, once for each contender, from the same weights and batches."""

import math
from pydoc_data.topics import topics

import torch

from cutegemm.bench.models.compilers import compiler
from cutegemm.bench.models.networks import Gpt2
from cutegemm.bench.models.results import Curve
from cutegemm.bench.models.worker import Failure, Worker
from cutegemm.bench.models.workloads import EAGER, FLOAT32, FP8_TRAINING, OURS, Course

LEARNING_RATE = 5e-4
WARM_UP_STEPS = 20


class Trainer:
    device = "cuda"

    def train(self, course: Course, contender: str) -> list[float]:
        """The loss of each step. The weights are float32, and autocast makes the products bf16."""
        network = Gpt2(course.config, compiler(contender), torch.float32, self.device)
        weights = list(network.model.parameters())
        optimizer = torch.optim.AdamW(weights, LEARNING_RATE, betas=(0.9, 0.95), fused=True)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.05, total_iters=WARM_UP_STEPS)
        losses = []
        for batch in _batches(course).to(self.device):
            with torch.autocast(self.device, torch.bfloat16, enabled=contender != FLOAT32):
                loss = network.compiled(batch[:, :-1].clone(), batch[:, 1:].clone()).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            losses.append(loss.detach())
        return torch.stack(losses).tolist()


def measure_curves(course: Course, trainer: type[Trainer] = Trainer) -> dict[str, Curve]:
    workers = dict.fromkeys((FLOAT32, EAGER), Worker(trainer))
    workers |= {name: Worker(trainer) for name in (OURS, *FP8_TRAINING)}
    try:
        for name, worker in workers.items():
            worker.ask("train", course, name)
        return {name: _curve(worker.answer()) for name, worker in workers.items()}
    finally:
        for worker in set(workers.values()):
            worker.close()


def _curve(answer: list[float] | Failure) -> Curve:
    if isinstance(answer, Failure):
        return Curve([], answer.reason)
    for step, loss in enumerate(answer):
        if not math.isfinite(loss):
            return Curve(answer[:step], f"the loss of step {step + 1} is {loss}")
    return Curve([round(loss, 5) for loss in answer])


def _batches(course: Course) -> torch.Tensor:
    """(steps, batch, tokens + 1) bytes, from random places in Python's language reference."""
    text = torch.tensor(list("\n".join(dict.fromkeys(topics.values())).encode()))
    windows = text.unfold(0, course.tokens + 1, 1)
    generator = torch.Generator().manual_seed(0)
    return windows[torch.randint(len(windows), (course.steps, course.batch), generator=generator)]
