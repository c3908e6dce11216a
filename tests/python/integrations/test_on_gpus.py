"""What the integration does differently on a GPU. On a CPU, these tests say that it is one."""

from contextlib import contextmanager

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig, AutoModelForCausalLM, StaticCache

import latenta
from gpus import needs_hardware
from latenta.integrations.transformers import captured, long_prefill
from models import COMMON, assert_logits_close, build, cache_of, tokens
from mrope_models import build_mrope, prompts

ROOM, PROMPT = 24, 9


def llama(**options):
    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", **COMMON | {"num_key_value_heads": 2})
    return AutoModelForCausalLM.from_config(config, **options).eval()


def pair(kind):
    """Returns the stock model, and the same under latenta."""
    if kind == "llama":
        return llama(), llama(attn_implementation="latenta")
    dense = {"first_k_dense_replace": 9}
    return build(kind, **dense), latenta.enable(build(kind, **dense), linear=False)


@pytest.fixture
def sdpa_calls(monkeypatch):
    calls, sdpa = [], long_prefill.scaled_dot_product_attention
    monkeypatch.setattr(long_prefill, "has_faster_sdpa", lambda like: True)
    monkeypatch.setattr(long_prefill, "LEAST_TOKENS", 16)
    monkeypatch.setattr(
        long_prefill,
        "scaled_dot_product_attention",
        lambda q, *args, **options: calls.append(q.shape[::2]) or sdpa(q, *args, **options),
    )
    return calls


@pytest.mark.parametrize("kind", ["deepseek_v3 yarn bias", "mistral4", "llama"])
def test_only_a_long_first_prefill_stays_with_sdpa(kind, sdpa_calls):
    (stock, ours), ids = pair(kind), tokens(2, 45)
    first = ours(ids[:, :20], use_cache=True)
    assert sdpa_calls == [(2, 20)] * ours.config.num_hidden_layers
    sdpa_calls.clear()
    rest = ours(ids[:, 20:], past_key_values=cache_of(first))
    assert_logits_close(torch.cat([first.logits, rest.logits], 1), stock(ids).logits)
    ours(ids[:, :15])
    assert not sdpa_calls


@pytest.mark.parametrize("is_hooked", [False, True])
def test_a_padded_mla_prefill_reaches_it_without_its_padding(is_hooked, sdpa_calls):
    (stock, ours), ids = pair("deepseek_v3"), tokens(2, 30)
    if is_hooked:
        ours.model.layers[0].self_attn.q_b_proj.register_forward_hook(lambda *_: None)
    mask = torch.arange(30) >= torch.tensor([[0], [11]])
    assert_logits_close(ours(ids, mask).logits[mask], stock(ids, mask).logits[mask])
    assert sdpa_calls == [(1, 30), (1, 19)] * 2


@pytest.mark.parametrize(("kind", "layers"), [("bailing_hybrid", 2), ("dots3_note dense", 1)])
def test_it_keeps_gates_and_leaves_windows_to_latenta(kind, layers, sdpa_calls):
    stock, ids = build(kind), tokens(1, 20)
    expected = stock(ids).logits
    assert_logits_close(latenta.enable(stock)(ids).logits, expected)
    assert len(sdpa_calls) == layers


def test_large_images_stay_with_it(sdpa_calls):
    stock = build_mrope("qwen2_vl")
    inputs = prompts(stock, [[3, (1, 4, 12), 2, (1, 10, 6), 4]])
    expected = stock(**inputs).logits
    with torch.enable_grad():  # The text's attention is then the model's own, as on a GPU.
        assert_logits_close(latenta.enable(stock)(**inputs).logits, expected)
    assert sdpa_calls == [(1, 48), (1, 60)] * 2


@pytest.mark.parametrize("option", [{"round_probabilities": False}, {"batch_invariant": True}])
def test_sdpa_does_not_take_what_it_cannot_promise(option, sdpa_calls, kernels):
    latenta.enable(build("youtu"), **option)(tokens(1, 40))
    assert not sdpa_calls
    assert kernels["varlen_attention"] == 2


@contextmanager
def as_in_a_capture():
    def refuse(*_, **__):
        raise AssertionError("a value was read on the host")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(captured, "may_be_captured", lambda device: True)
        for name in ("__int__", "__bool__", "item", "tolist", "numpy", "nonzero", "equal"):
            patch.setattr(torch.Tensor, name, refuse)
        patch.setattr(torch, "equal", refuse)
        yield


class Decoding:
    """A model after its prompt, with the tensors that a graph of one step would read."""

    def __init__(self, model, form, device="cpu"):
        self.model, self.form, self.ids = model.to(device), form, tokens(2, ROOM).to(device)
        self.real = torch.ones_like(self.ids, dtype=torch.bool)
        if form != "none":
            self.real[1, :3] = self.real[0, 5] = False
        self.cache, self.length = StaticCache(model.config, ROOM), PROMPT
        model(self.ids[:, :PROMPT], self.real[:, :PROMPT], past_key_values=self.cache)
        self.inputs = self.next_inputs()

    def next_inputs(self):
        seen = self.real & (torch.arange(ROOM, device=self.ids.device) <= self.length)
        full = seen[:, None, None]
        additive = full.float().log().clamp(min=torch.finfo().min)
        masks = {"none": [], "2-D": [seen.long()], "bool": [full], "float": [additive]}
        token = self.ids[:, self.length, None].clone()
        return [token, torch.full_like(token, self.length), *masks[self.form]]

    def step(self, token, positions, mask=None):
        return self.model(token, mask, positions, past_key_values=self.cache).logits

    def rewind(self):
        for layer in self.cache.layers:
            layer.cumulative_length.fill_(PROMPT)

    def logits_of(self, replay):
        logits = []
        for self.length in range(PROMPT, ROOM):
            for held, new in zip(self.inputs, self.next_inputs(), strict=True):
                held.copy_(new)
            logits.append(replay().clone())
        return torch.cat(logits, 1)

    def expected(self, stock):
        return stock.to(self.ids.device)(self.ids, self.real).logits[:, PROMPT:]


@pytest.mark.parametrize("form", ["none", "2-D", "bool", "float"])
@pytest.mark.parametrize("kind", ["deepseek_v3 yarn bias", "mistral4", "llama"])
def test_a_recorded_decode_step_follows_the_cache_and_the_mask(kind, form, kernels):
    stock, ours = pair(kind)
    run = Decoding(ours, form)
    with as_in_a_capture(), torch.no_grad():
        graph = make_fx(lambda *x: run.step(*x))(*run.inputs)
        run.rewind()
        kernels.clear()
        logits = run.logits_of(lambda: graph(*run.inputs))
    assert_logits_close(logits, run.expected(stock))
    assert kernels["varlen_attention" if kind == "llama" else "mla_decode"] == 2 * (ROOM - PROMPT)


@pytest.mark.parametrize("form", ["2-D", "bool"])
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama"])
def test_a_compiled_decode_step_is_one_graph_that_cuda_graphs_take(kind, form, monkeypatch):
    (stock, ours), operators = pair(kind), []
    run = Decoding(ours, form)
    monkeypatch.setattr(captured, "may_be_captured", lambda device: True)

    def backend(graph, inputs):
        operators.append([x.target for x in graph.graph.nodes if "latenta" in str(x.target)])
        return graph.forward

    torch.compiler.reset()
    step = torch.compile(run.step, fullgraph=True, backend=backend)
    with torch.no_grad():
        assert_logits_close(run.logits_of(lambda: step(*run.inputs)), run.expected(stock))
    (ours,) = operators
    assert len(ours) == 2
    assert not any(torch.Tag.cudagraph_unsafe in x.tags for x in ours)


def test_plain_attention_also_compiles_whole_over_a_growing_cache(monkeypatch):
    (stock, ours), ids = pair("llama"), tokens(2, 14)
    cache = cache_of(ours(ids[:, :PROMPT], use_cache=True))
    monkeypatch.setattr(captured, "may_be_captured", lambda device: True)
    torch.compiler.reset()
    step = torch.compile(ours, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        logits = [step(x, past_key_values=cache).logits for x in ids[:, PROMPT:].split(1, 1)]
    assert_logits_close(torch.cat(logits, 1), stock(ids).logits[:, PROMPT:])


@pytest.mark.parametrize("fault", ["a finite term", "a short mask", "a layer that lags"])
def test_what_a_captured_step_cannot_refuse_becomes_a_bad_length(fault):
    run = Decoding(pair("deepseek_v3")[1], "2-D" if fault == "a short mask" else "float")
    if fault == "a finite term":
        run.inputs[2][1, 0, 0, 4] = -1
    elif fault == "a short mask":
        run.inputs[2] = run.inputs[2][:, :PROMPT]
    else:
        run.cache.layers[1].cumulative_length.sub_(1)
    with as_in_a_capture(), pytest.raises(ValueError, match=r"seq_lens.*-1"):
        run.step(*run.inputs)


@needs_hardware
@pytest.mark.parametrize("kind", ["deepseek_v3", "llama"])
def test_a_decode_step_in_a_real_cuda_graph(kind):
    stock, ours = pair(kind)
    run, graph = Decoding(ours, "bool", "cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        run.step(*run.inputs)
        with torch.cuda.graph(graph):
            out = run.step(*run.inputs)
    run.rewind()
    assert_logits_close(run.logits_of(lambda: graph.replay() or out), run.expected(stock))
