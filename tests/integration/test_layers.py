import copy
import functools
import io
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from cutegemm import restore_linears, swap_linears
from tests.integration.cases import error, normal


def small_gpt2(device="cpu", dtype=torch.bfloat16):
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": 1027, "n_positions": 128, "n_embd": 192, "n_layer": 1, "n_head": 3}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config).to(device, dtype)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8, bias=False)).bfloat16()


def classes(model):
    return [type(module) for module in model.modules()]


def test_a_swapped_gpt2_trains_as_exactly_as_torch(device):
    def step(model):
        output = model(tokens, labels=tokens)
        output.loss.backward()
        return output.logits, torch.cat([p.grad.flatten() for p in model.parameters()])

    tokens, eager = torch.randint(1027, (2, 128), device=device), small_gpt2(device)
    ours, exact = copy.deepcopy(eager), copy.deepcopy(eager).float()
    report = swap_linears(ours)
    assert (len(report.swapped), report.left) == (5, {})
    for got, peer, truth in zip(step(ours), step(eager), step(exact), strict=True):
        assert error(got, truth) <= 1.5 * error(peer, truth)


def test_the_state_and_tied_weights_stay(log):
    model = small_gpt2()
    before, parameters = model.state_dict(), list(model.parameters())
    swap_linears(model)
    assert list(model.state_dict()) == list(before)
    assert all(p is q for p, q in zip(model.parameters(), parameters, strict=True))
    assert model.lm_head.weight is model.transformer.wte.weight
    model.load_state_dict(before)
    model(torch.zeros(1, 4, dtype=torch.long))
    assert len(log) == 5


def test_hooks_still_run(log):
    model, seen = mlp(), []
    model[0].register_forward_hook(lambda *_: seen.append("forward"))
    model[2].register_full_backward_hook(lambda *_: seen.append("backward"))
    prune.l1_unstructured(model[0], "weight", amount=0.5)
    swap_linears(model)
    model(normal(4, 8)).sum().backward()
    assert seen == ["forward", "backward"]
    assert int((log[0][1][1] == 0).sum()) == 64


def through_a_file(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_copy_stays_swapped_and_can_be_restored(duplicate, log):
    model, tokens = small_gpt2(), torch.arange(4)[None]
    original = classes(model)
    swap_linears(model)
    other = duplicate(model)
    assert torch.equal(other(tokens).logits, model(tokens).logits) and len(log) == 10
    assert restore_linears(other) == 5
    assert classes(other) == original != classes(model)
    other(tokens)
    assert len(log) == 10


def test_swapping_and_restoring_twice_change_nothing_more():
    model = mlp()
    assert swap_linears(model) == swap_linears(model)
    assert (restore_linears(model), restore_linears(model)) == (2, 0)
    assert classes(model) == classes(mlp())


def test_the_report_says_what_was_left_and_why():
    class Scaled(nn.Linear):
        pass

    model = nn.ModuleDict(
        {
            "plain": nn.Linear(8, 8),
            "attention": nn.MultiheadAttention(8, 2),
            "subclass": Scaled(8, 8),
            "normed": parametrizations.weight_norm(nn.Linear(8, 8)),
            "patched": nn.Linear(8, 8),
            "sparse": nn.Linear(8, 8),
        }
    ).bfloat16()
    model["patched"].forward = lambda x: x
    model["sparse"].weight = nn.Parameter(model["sparse"].weight.to_sparse())
    model["router"] = nn.Linear(8, 8)
    before = classes(model)
    report = swap_linears(model)
    assert sum(a is not b for a, b in zip(before, classes(model), strict=True)) == 1
    assert str(report).splitlines() == [
        "1 of 7 linear layers use cutegemm",
        "  left attention.out_proj: nn.MultiheadAttention reads its weight and never calls it",
        "  left subclass: it is a Scaled, a subclass that may compute something else",
        "  left normed: it is a ParametrizedLinear, a subclass that may compute something else",
        "  left patched: its forward method has been replaced",
        "  left sparse: its weight is sparse, or a subclass of Tensor",
        "  left router: its weight is torch.float32",
    ]


def test_a_float32_model_follows_autocast(log):
    model, x = mlp().float(), torch.randn(4, 8)
    assert swap_linears(model).swapped == ("0", "2")
    assert model(x).dtype == torch.float32
    with torch.autocast("cpu"):
        assert model(x).dtype == torch.bfloat16


def test_a_swapped_model_compiles_whole_and_a_compiled_one_sees_the_swap(log, fresh_compiler):
    model, x = mlp(), normal(4, 8)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for change, calls in ((repr, 0), (swap_linears, 2), (restore_linears, 0)):
        change(model)
        log.clear()
        compiled(x)
        assert len(log) == calls


@pytest.mark.parametrize("function", [swap_linears, restore_linears])
def test_only_a_module_is_taken(function):
    with pytest.raises(TypeError, match="model is a dict"):
        function({})


@pytest.mark.parametrize("detach", [False, True])
def test_restoring_takes_our_forward_out_of_accelerates_hooks(detach, log):
    from accelerate import hooks

    model, tokens = small_gpt2(), torch.arange(4)[None]
    swap_linears(model)
    for module in model.modules():
        hooks.add_hook_to_module(module, hooks.ModelHook())
    if detach:
        hooks.remove_hook_from_module(model, recurse=True)
    assert restore_linears(model) == 5
    model(tokens)
    assert not log
    assert len(swap_linears(model).swapped) == 5 * detach
    model(tokens)
    assert len(log) == 5 * detach


def test_a_wrapper_that_kept_our_forward_gets_torchs_after_restoring(log):
    model = mlp()
    swap_linears(model)
    kept = model[0].forward
    restore_linears(model)
    kept(normal(4, 8))
    assert not log


def test_a_model_that_release_0_1_pickled_is_still_swapped(log):
    model = torch.load(Path(__file__).with_name("swapped-0.1.pt"), weights_only=False)
    result = model(x := normal(4, 8))
    assert len(log) == restore_linears(model) == 2
    torch.testing.assert_close(result, model(x))


def test_the_flop_counter_counts_swapped_layers_as_it_does_torchs(device):
    def count(model):
        with FlopCounterMode(display=False) as counter:
            model(tokens, labels=tokens).loss.backward()
        return counter.get_total_flops()

    model, tokens = small_gpt2(device), torch.randint(1027, (2, 16), device=device)
    expected = count(model)
    swap_linears(model)
    assert count(model) == expected > 0


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("saved", "recomputed"), [([], 2), (["mm"], 1), (["addmm"], 1), (["mm", "addmm"], 0)], ids=str
)
def test_a_checkpoint_that_saves_torchs_products_saves_ours(
    saved, recomputed, compiled, log, fresh_compiler
):
    ops = [getattr(torch.ops.aten, name).default for name in saved]
    policy = functools.partial(create_selective_checkpoint_contexts, ops)
    model = nn.Sequential(*mlp(), nn.GELU())
    swap_linears(model)

    def run(x):
        return checkpoint(model, x, use_reentrant=False, context_fn=policy)

    run = torch.compile(run, backend="aot_eager", fullgraph=True) if compiled else run
    y = run(normal(2, 4, 8, grad=True))
    log.clear()
    y.sum().backward()
    assert len(log) == 4 + recomputed
