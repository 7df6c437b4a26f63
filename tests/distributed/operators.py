"""Checks of calls on DTensors against the same calls in one process. Every rank runs them."""

import contextlib
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves

import cutegemm as cg
from tests.distributed.cases import CASES, TOGETHER, WRONG_TOGETHER, Case

# Over four ranks a sum is rounded to float16 seven times, and once in one process.
ROUNDING = 8 * 2**-11


def place(x, mesh, placements):
    """Give each rank its part, with no collective. Partial sums differ, and add up exactly."""
    sharded = [Replicate() if p.is_partial() else p for p in placements]
    x = x.detach().to(mesh.device_type)
    local = distribute_tensor(x, mesh, sharded, src_data_rank=None).to_local()
    for axis, p in enumerate(placements):
        if p.is_partial():
            factors = {2: (-1, 2), 4: (1, -1, 0, 1)}[mesh.size(axis)]
            local = local * factors[mesh.get_local_rank(axis)]
    return DTensor.from_local(local.clone(), mesh, placements, shape=x.shape, stride=x.stride())


def assert_agrees(found, expected, bound=ROUNDING):
    """Each rank compares its own shard, so the only collective is that of partial sums."""
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    placements = _when_summed(found)
    own = found.detach().redistribute(placements=placements).to_local().double()
    wanted = place(expected, found.device_mesh, placements).to_local().double()
    assert own.shape == wanted.shape
    assert (own - wanted).norm().item() <= bound * expected.double().norm().item()


def outcome(case, tensors, seeds):
    """Return the results and the gradients. `seeds` makes a gradient for each result."""
    trains = [x.requires_grad_() for x in tensors.values() if case.trains and x.is_floating_point()]
    results = tree_leaves(case.call(**tensors))
    return [*results, *(torch.autograd.grad(results, trains, seeds(results)) if trains else ())]


def _seeds(results):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(y.shape, generator=generator).to(y.dtype) for y in results]


def _placed_seeds(results):
    pairs = zip(_seeds(results), results, strict=True)
    return [place(seed, y.device_mesh, _when_summed(y)) for seed, y in pairs]


def _when_summed(x):
    return [Replicate() if p.is_partial() else p for p in x.placements]


def compare(mesh, case, layouts, call=None, free=0):
    """Check the case in each layout, which maps names to placements, against the CPU's reference.

    `call` stands in for the case's on DTensors. The first `free` layouts may make no collective.
    """
    whole = case.make()
    expected = outcome(case, whole, _seeds)
    for i, layout in enumerate(layouts):
        tensors = {name: place(x, mesh, layout[name]) for name, x in whole.items()}
        try:
            with CommDebugMode() if i < free else contextlib.nullcontext() as mode:
                found = outcome(case._replace(call=call or case.call), tensors, _placed_seeds)
            assert mode is None or mode.get_total_counts() == 0
            for pair in zip(found, expected, strict=True):
                assert_agrees(*pair)
        except Exception as error:
            raise AssertionError(f"{case.tensors} placed as {layout}") from error


def along(case, *groups):
    """On each dimension of the mesh, shard the tensors along one of its group of letters."""
    return {
        name: [next((Shard(own.index(x)) for x in xs if x in own), Replicate()) for xs in groups]
        for name, own in case.dimensions().items()
    }


def choices(letters, floats=True):
    return [Replicate(), *map(Shard, range(len(letters))), *[Partial()] * floats]


def rules(mesh, name):
    """What a rule allows needs no collective. Any other dimension is right too."""
    case = CASES[name]
    free = [*case.free, *TOGETHER.get(name, ())]
    others = sorted({*"".join(case.dimensions().values())} - {*case.free, "1"})
    others += WRONG_TOGETHER.get(name, ())
    groups = [(x,) * mesh.ndim for x in free] + [*itertools.pairwise(free)] * (mesh.ndim == 2)
    layouts = [along(case, *each) for each in (*groups, *((x,) * mesh.ndim for x in others))]
    compare(mesh, case, layouts, free=len(groups))


def any_placements(mesh, name, count):
    case, chance = CASES[name], random.Random(name)
    floats = {name: x.dtype == torch.float16 for name, x in case.make().items()}
    options = {name: choices(own, floats[name]) for name, own in case.dimensions().items()}
    layouts = [
        {name: chance.choices(own, k=mesh.ndim) for name, own in options.items()}
        for _ in range(count)
    ]
    compare(mesh, case, layouts)


def collectives(mesh, activation, every):
    """A layer's forward pass, in every placement or in those of tensor parallelism."""
    case = Case(cg.linear, "x:qd weight:gd bias:g", "")
    whole, after = case.make(), getattr(F, activation) if activation else lambda y: y
    layouts = [along(case, letter).values() for letter in "qgd"]
    if every:
        layouts = itertools.product(*([[p] for p in choices(x)] for x in ("qd", "gd", "g")))
    for layout in layouts:
        tensors = [place(x, mesh, p) for x, p in zip(whole.values(), layout, strict=True)]
        with CommDebugMode() as ours:
            cg.linear(*tensors, activation=activation)
        with CommDebugMode() as torchs:
            after(F.linear(*tensors))
        assert ours.get_total_counts() <= torchs.get_total_counts(), layout


def the_bias_is_added_once(mesh):
    """A quarter or a half of float16's smallest number would be 0."""
    case = Case(cg.linear, "x:mk weight:nk bias:n", "")
    x, weight, bias = case.make().values()
    tensors = zip((0 * x, weight, bias.fill_(2**-24)), along(case, "k").values(), strict=True)
    y = cg.linear(*(place(each, mesh, placements) for each, placements in tensors))
    assert y.placements == (Partial(),)
    assert_agrees(y, bias.expand(y.shape), bound=0)


def parallel_layers(mesh):
    """Column and row parallelism in few kernels. The only collectives are all-reduces."""
    case = Case(cg.linear, "x:TT weight:TT bias:T", "")
    layouts = [Replicate(), Shard(0), Shard(0)], [Shard(1), Shard(1), Replicate()]
    names = case.dimensions()
    compare(mesh, case, [{x: [p] for x, p in zip(names, ps, strict=True)} for ps in layouts])


def the_mean_loss_is_a_number(mesh):
    case = CASES["mean loss"]
    whole = case.make()
    for target in (whole["target"], torch.full_like(whole["target"], -100)):
        whole["target"] = target
        with CommDebugMode() as mode:
            loss = case.call(**{x: place(whole[x], mesh, p) for x, p in along(case, "b").items()})
        assert mode.get_total_counts() == 2  # of the losses and of the targets that count
        assert loss.item() == pytest.approx(case.call(**whole).item(), rel=1e-6, nan_ok=True)


def second_derivatives(mesh):
    def penalty(x, weight, bias):
        y = cg.linear(x, weight, bias)
        return torch.autograd.grad((y * y).sum() / 16, (x, weight, bias), create_graph=True)

    case = Case(penalty, "x:mk weight:nk bias:n", "")
    compare(mesh, case, [along(case, letter) for letter in "mnk"])


def autocast_and_inference(mesh):
    case = CASES["gelu"]
    whole = {name: x.float() for name, x in case.make().items()}
    with torch.inference_mode(), torch.autocast("cpu", torch.float16):
        for letter in "nk":
            tensors = {x: place(whole[x], mesh, p) for x, p in along(case, letter).items()}
            assert_agrees(case.call(**tensors), case.call(**whole))


def writes_before_the_backward_pass(mesh):
    x, weight = (place(torch.randn(8, 8).half(), mesh, [p]) for p in (Shard(0), Replicate()))
    weight.requires_grad_()
    cg.linear(x, weight).mul_(2).sum().backward()  # the result is not saved
    for written in (0, 1):
        y = cg.linear(x, weight, activation="relu")
        (x, y)[written].mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()


def refusals(mesh):
    plain = torch.ones(8, 8).half()
    x = place(plain, mesh, [Shard(1)])
    with pytest.raises(TypeError, match="x is a DTensor and weight is not"):
        cg.linear(x, plain)
    with pytest.raises(TypeError, match="is a DTensor and"):
        cg.linear(x, cg.QuantizedWeight.from_float(plain, "int8"))
    with pytest.raises(ValueError, match="out is given in a call on DTensors"):
        cg.gemm(x, x, out=x.clone())
    with pytest.raises(ValueError, match="weight_grad is given in a call on DTensors"):
        cg.linear(x, x, weight_grad=x.clone())
    with pytest.raises(ValueError, match="disagree on K"):  # though the first rank's shards agree
        cg.linear(x, place(plain[:, :7], mesh, [Shard(1)]))
    first = place(plain, DeviceMesh("cpu", [0]), [Replicate()])
    with pytest.raises(ValueError, match="on different meshes"):
        cg.linear(x, first)
    if mesh.get_rank():
        with pytest.raises(ValueError, match="this rank is not in the mesh"):
            cg.linear(first, first)
