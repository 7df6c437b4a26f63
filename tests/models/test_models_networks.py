import pytest
import torch

from cutegemm.bench.models.accuracy import imitate_fp8, objection, relative_errors
from cutegemm.bench.models.networks import NETWORKS
from cutegemm.bench.models.variants import VARIANTS
from cutegemm.bench.models.workloads import WORKLOADS, Case
from tests.models.stand_ins import TINY


def build(name, dtype=torch.bfloat16, compiler=lambda forward: forward):
    return (NETWORKS | VARIANTS)[TINY[name].family](TINY[name].config, compiler, dtype, "cpu")


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("gpt2", 124_439_808), ("llama", 8 * 218_112_000 + 9 * 4096), ("bert", 108_891_648)],
)
def test_the_models_have_their_real_sizes(name, parameters):
    network = NETWORKS[name](WORKLOADS[name].config, lambda f: f, torch.bfloat16, "meta")
    assert sum(p.numel() for p in network.model.parameters()) == parameters


@pytest.mark.parametrize("name", TINY)
def test_a_step_repeats_itself_and_float32_has_the_same_weights_and_inputs(name):
    for case in TINY[name].cases:
        step = build(name).step(case)
        first = {key: result.clone() for key, result in step().items()}
        torch.testing.assert_close(step(), first, rtol=0, atol=0)
        errors = relative_errors(first, build(name, torch.float32).step(case)())
        assert all(0 < error < 0.03 for error in errors.values()), errors


def test_training_reports_every_gradient():
    network = build("gpt2")
    results = network.step(TINY["gpt2"].cases[0])()
    assert results.keys() == {"output", *dict(network.model.named_parameters())}


def test_decoding_from_the_cache_continues_the_prefill():
    seen = []

    def spy(forward):
        return lambda *inputs: (seen.append(inputs), forward(*inputs))[1]

    network = build("llama", torch.float32, spy)
    whole = network.step(Case("prefill", 2, 10))()["output"]
    embeddings, cache = seen[0]
    cache.places = cache.places[-1:]
    for tensor in (*cache.keys, *cache.values):
        tensor[:, :, -1] = 0
    torch.testing.assert_close(network.forward(embeddings[:, -1:], cache), whole[:, -1:])


@pytest.mark.parametrize(("name", "compilations"), [("gpt2", 1), ("llama", 2), ("bert", 1)])
def test_a_model_is_one_graph_with_torchs_attention(name, compilations):
    graphs = []

    def compiler(forward):
        def record(graph, _):
            graphs.append(graph)
            return graph

        return torch.compile(forward, backend=record, fullgraph=True, dynamic=False)

    torch.compiler.reset()
    network = build(name, compiler=compiler)
    for case in TINY[name].cases:
        network.step(case)()
    assert len(graphs) == compilations
    attention = [n for n in graphs[0].graph.nodes if "scaled_dot_product" in str(n.target)]
    assert len(attention) == 2


def test_a_lost_bias_is_noticed():
    case = TINY["bert"].cases[0]
    exact, network = build("bert", torch.float32).step(case)(), build("bert")
    yardstick = relative_errors(network.step(case)(), exact)
    network.model.encoder.layer[1].output.dense.bias.data.zero_()
    assert "more than 1.5 times" in objection(
        relative_errors(network.step(case)(), exact), yardstick
    )


def test_imitated_fp8_has_the_error_of_two_roundings_to_three_bits():
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(512, 512, bias=False), torch.randn(64, 512)
    with torch.no_grad():
        exact = layer(x)
        imitate_fp8(layer)
        assert 0.03 < relative_errors({"y": layer(x)}, {"y": exact})["y"] < 0.04


def test_the_layers_namesakes_share_one_error():
    exact = {"h.0.w": torch.tensor([3.0]), "h.11.w": torch.tensor([4.0]), "b": torch.ones(1)}
    found = exact | {"h.0.w": torch.tensor([4.0])}
    assert relative_errors(found, exact) == {"h.*.w": pytest.approx(0.2), "b": 0}


@pytest.mark.parametrize(("error", "passes"), [(1.5, True), (1.51, False), (float("nan"), False)])
def test_an_error_may_be_half_as_large_again(error, passes):
    assert (objection({"a": 0.1, "b": error}, {"a": 1.0, "b": 1.0}) is None) == passes
