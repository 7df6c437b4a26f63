"""`compile_generate` gives transformers' tokens. On the CPU, references stand in for kernels."""

import copy

import pytest
import torch
import transformers
from transformers import StoppingCriteria

from cutegemm import compile_report, quantize_weights
from cutegemm.generation import decoder
from cutegemm.runtime import cache
from cutegemm.transformers import compile_generate
from tests.integration.backend.harness import error

SIZES = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 96}
SIZES |= {"intermediate_size": 256, "num_key_value_heads": 2, "head_dim": 128}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "initializer_range": 0.06}
RECORDS = {"return_dict_in_generate": True, "output_logits": True, "output_scores": True}

pytestmark = pytest.mark.filterwarnings("error:cutegemm|the model reads")


def small(family="llama", device="cpu", **settings):
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, attn_implementation="eager"
    )
    return model.to(device).eval()


def prompts(*lengths, device="cpu"):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, 96, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def check(model, inputs, new=5):
    """Compare each step's logits with transformers', which is made to take the same tokens."""
    ours = model.generate(**inputs, max_new_tokens=new, **RECORDS)
    theirs = type(model).generate(
        model,
        **inputs,
        max_new_tokens=new,
        prefix_allowed_tokens_fn=lambda row, so_far: [ours.sequences[row, len(so_far)].item()],
        **RECORDS,
    )
    assert len(ours.logits) == new and torch.equal(ours.sequences, theirs.sequences)
    for step, (found, expected) in enumerate(zip(ours.logits, theirs.logits, strict=True)):
        assert max(map(error, found, expected)) < 0.06, step
        assert torch.equal(found.argmax(1), ours.sequences[:, step - new])


@pytest.fixture
def uncompiled(monkeypatch):
    """For tests of what lies around the layers."""
    monkeypatch.setattr(torch, "compile", lambda function, backend: function)


class Streamed(list):
    def put(self, tokens):
        self.append(tokens.tolist())

    def end(self):
        self.append("end")


@pytest.mark.parametrize("format", [None, "int4"])
def test_one_graph_serves_every_layer_and_length(format, device, monkeypatch):
    monkeypatch.setattr(decoder, "LEAST_CAPACITY", 16)
    model = small(device=device)
    if format:
        quantize_weights(model, format)
    check(compile_generate(model), prompts(7, device=device))
    kernels = len(cache._object_files)
    for length in (1, 11, 12, *[70, 600] * (device == "cuda")):
        check(model, prompts(length, device=device))
    kept, model.generation_config.cache_implementation = model.generate._decoder, "static"
    for _ in range(3):
        model.generate(**prompts(300, device=device), max_new_tokens=1)
    assert model.generate._decoder is kept
    assert len(compile_report().graphs) == 1 and not compile_report().left
    assert len(cache._object_files) == kernels


def test_batches_are_padded_on_the_left(device):
    model = compile_generate(small(device=device))
    check(model, prompts(9, 1, 4, device=device))
    check(model, prompts(2, 3, 3, device=device))  # over the first call's keys
    if device == "cpu":
        for lengths in ((4, 2), (1, 2, 3, 4, 5)):
            check(model, prompts(*lengths), new=2)
        assert len(compile_report().graphs) == 2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mistral", {"sliding_window": 4}),
        ("qwen3", {}),
        ("gemma2", {"sliding_window": 4, "attn_logit_softcapping": 0.5}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    ],
)
def test_other_families(family, settings, uncompiled):
    check(compile_generate(small(family, **settings)), prompts(9, 3))


class AfterToken(StoppingCriteria):
    def __init__(self, token):
        self.token = token

    def __call__(self, input_ids, scores, **keywords):
        return input_ids[:, -1] == self.token


def test_sampling_stopping_and_streaming_are_transformers_own(uncompiled):
    """Only a few tokens are allowed, and they are equally likely, so rounding changes no draw."""
    model, inputs = small(), prompts(5, 2)

    def generate(**options):
        torch.manual_seed(3)
        flat = [lambda tokens, scores: torch.where(torch.arange(96) < 8, 0 * scores, -torch.inf)]
        options |= {"do_sample": True, "logits_processor": flat, "streamer": Streamed()}
        found = model.generate(**inputs, max_new_tokens=40, **options)
        return found.tolist(), options["streamer"], torch.rand(1)

    cases = [{"eos_token_id": 3}, {"stopping_criteria": [AfterToken(5)], "num_return_sequences": 2}]
    expected = [generate(**options) for options in cases]
    compile_generate(model)
    assert [generate(**options) for options in cases] == expected
    assert all(len(tokens[0]) < 45 for tokens, _, _ in expected)


def test_stop_strings(uncompiled):
    from tokenizers import Tokenizer, decoders, models

    letters = Tokenizer(models.BPE({chr(32 + i): i for i in range(96)}, []))
    letters.decoder = decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters)
    model, inputs = compile_generate(small()), prompts(4)
    whole = model.generate(**inputs, max_new_tokens=8)
    stop = tokenizer.decode(whole[0, 5:7])
    cut = model.generate(**inputs, max_new_tokens=8, stop_strings=stop, tokenizer=tokenizer)
    assert torch.equal(cut, whole[:, :7])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam_search"),
        ({"attention_mask": torch.tensor([[1, 0, 1]])}, "not padded on the left"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"inputs_embeds": torch.ones(1, 3, 128, dtype=torch.bfloat16)}, "inputs_embeds"),
        ({"prompt_lookup_num_tokens": 2}, "assisted"),
    ],
)
def test_other_calls_run_as_before(options, reason):
    model, tokens = small(), torch.tensor([[5, 6, 7]])
    expected = model.generate(tokens, max_new_tokens=3, **options)
    with pytest.warns(UserWarning, match=reason):
        found = compile_generate(model).generate(tokens, max_new_tokens=3, **options)
    assert torch.equal(found, expected)


def test_it_follows_the_model_and_leaves_it_as_it_was(uncompiled):
    model, inputs = small(), prompts(6)
    before = model(**inputs).logits
    with torch.inference_mode():
        check(compile_generate(model), inputs)
    assert torch.equal(model(**inputs).logits, before)
    model.model.layers[0].self_attn.scaling = 1e-3
    check(model, inputs)
    quantize_weights(model, "int4")
    check(model, inputs)
    copied = copy.deepcopy(model)
    copied.lm_head.weight.data.neg_()
    check(copied, inputs)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), "pass a model of transformers"),
        (lambda: torch.compile(small()), "do not compile it first"),
        (lambda: small().float(), "not bfloat16"),
        (lambda: small(rope_parameters={"rope_type": "dynamic", "factor": 2.0}), "rotary"),
        (lambda: small(layer_types=["full_attention", "chunked_attention"]), "state beside"),
    ],
)
def test_a_model_that_it_cannot_serve_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compile_generate(make())


def test_a_layer_that_attends_twice_is_refused(uncompiled):
    with pytest.raises(ValueError, match="attends twice"):
        compile_generate(small("diffllama")).generate(**prompts(3), max_new_tokens=2)
