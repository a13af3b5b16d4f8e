"""A graph grows as a new trace would, or says why it cannot; and counts what runs again."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode
from torch_networks import Case, energy

import memviz as mv


class Around(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run, self.layers = run, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.run(*self.layers, *inputs)


def peak(graph):
    return mv.simulate(graph).peak_bytes


def language_model(name, **settings):
    sizes = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    config = transformers.AutoConfig.for_model(name, use_cache=False, **sizes | settings)
    kind = "AutoModelForMaskedLM" if "bert" in name else "AutoModelForCausalLM"
    return getattr(transformers, kind).from_config(config).train()


def tokens(batch, length):
    ids = torch.randint(3, 64, (batch, length))
    return {"input_ids": ids, "labels": ids}


def tagger(batch, length=12):
    def run(embed, lstm, head, words):
        return head(lstm(embed(words))[0]).permute(0, 2, 1)

    words = torch.randint(9, (length, batch))
    module = Around(run, nn.Embedding(9, 16), nn.LSTM(16, 16), nn.Linear(16, 9))
    return Case(module, (words,), partial(functional.cross_entropy, target=words.clone()))


def translator(batch):
    inputs = {
        "src": torch.randn(12, batch, 16),
        "tgt": torch.randn(6, batch, 16),
        "tgt_mask": nn.Transformer.generate_square_subsequent_mask(6),
        "src_key_padding_mask": torch.zeros(batch, 12, dtype=torch.bool),
    }
    return Case(nn.Transformer(16, 2, 1, 1, 32), inputs, energy)


def around(run, layer, shape):
    return lambda batch: Case(Around(run, layer()), (torch.randn(shape(batch)),), energy)


def attends(layer, x):
    heads = layer(x).permute(1, 0, 2)[:, None]
    return functional.scaled_dot_product_attention(heads, heads, heads)


GRU, HEADS = partial(nn.GRU, 16, 16), partial(nn.MultiheadAttention, 16, 2)
SEQUENCES = {
    "tagger": tagger,
    "translator": translator,
    "as long as it is wide": around(lambda gru, x: gru(x), GRU, lambda n: (4, n, 16)),
    "attention": around(lambda heads, x: heads(x, x, x), HEADS, lambda n: (12, n, 16)),
    "by hand": around(attends, partial(nn.Linear, 16, 16), lambda n: (12, n, 16)),
    "transposed": around(lambda gru, x: gru(x.transpose(0, 1)), GRU, lambda n: (n, 5, 16)),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("name", SEQUENCES)
def test_the_batch_grows_on_the_axis_where_the_model_has_it(name):
    def trace(batch, **options):
        case = SEQUENCES[name](batch)
        return mv.trace(case.module, case.inputs, loss=case.loss, **options)

    grown, fresh = trace(4).at(batch=32), trace(32, real=True)
    assert (grown.inputs, fresh.batch) == (fresh.inputs, 32)
    assert grown.forward_flops == pytest.approx(fresh.forward_flops, rel=0.01)
    assert peak(grown) == pytest.approx(peak(fresh), rel=0.05)


def test_tokens_with_the_length_first_are_measured_at_other_sizes():
    module, inputs, loss = tagger(4)
    sizes = {"batch": 16, "length": 50}
    result = mv.measure(module, inputs, loss=loss, device="cpu", steps=1, progress=False, **sizes)
    assert result.measured_bytes == pytest.approx(tagger(**sizes).peak(), rel=0.02)


def test_a_step_of_its_own_at_batch_1_still_grows():
    module = nn.Conv2d(3, 8, 3)
    graph, fresh = (mv.trace(module, {"data": (n, 3, 16, 16)}) for n in (1, 8))
    assert peak(graph.at(batch=8)) == peak(fresh)


def test_a_length_is_not_taken_for_a_batch():
    module, alone = Around(lambda gru, x: gru(x), GRU()), (torch.randn(5, 16),)
    assert "batch_axis=" in mv.trace(module, alone).fixed_batch
    with pytest.raises(mv.ShapeError, match="batch_axis="):
        mv.trace(module, alone, batch=8)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("opt", {"word_embed_proj_dim": 32, "ffn_dim": 32, "max_position_embeddings": 64}),
        ("roberta", {"intermediate_size": 32, "max_position_embeddings": 66}),
        ("gptj", {"rotary_dim": 4, "n_positions": 64}),
    ],
)
def test_a_length_ends_where_the_real_model_fails(name, settings):
    model = language_model(name, **settings)
    most = mv.trace(model, tokens(2, 32)).lengths.most
    model(**tokens(1, most))
    with pytest.raises((IndexError, RuntimeError)):
        model(**tokens(1, most + 1))
    with pytest.raises(mv.ModelError):
        mv.trace(model, tokens(2, most + 1))


def test_a_padded_llama_grows_past_its_config_and_a_million_tokens():
    model = language_model("llama", intermediate_size=32, max_position_embeddings=64)
    inputs = tokens(8, 64) | {"attention_mask": torch.arange(64).clamp(max=1).expand(8, 64)}
    grown = mv.trace(model, inputs).at(length=200_000)
    assert peak(grown) == pytest.approx(peak(mv.trace(model, inputs, length=200_000)), rel=0.005)


CHECKPOINTS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "plain": partial(checkpoint, use_reentrant=False),
    "selective": partial(
        checkpoint,
        use_reentrant=False,
        context_fn=partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]),
    ),
}


def counted(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_models_own_checkpoints_count_as_recomputation(name):
    def chain(through, first, *rest):
        def block(layer, x):
            return (layer(x).relu() @ layer.weight).tanh()

        x = first(rest[-1])
        for layer in rest[:-1]:
            x = through(block, layer, x)
        return x.sum()

    layers, x = [nn.Linear(256, 256) for _ in range(5)], torch.randn(64, 256)
    plain = Around(partial(chain, lambda block, *args: block(*args)), *layers)
    model = Around(partial(chain, CHECKPOINTS[name]), *layers)
    extra = counted(lambda: model(x).backward()) - counted(lambda: plain(x).backward())
    graph = mv.trace(model, (x[:4],)).at(batch=64)
    assert mv.simulate(graph).recompute == pytest.approx(extra / counted(lambda: plain(x)), 0.01)
    least = mv.compare(graph, "quick", progress=False)["recompute"].min()
    assert least == mv.simulate(graph).recompute
    assert mv.simulate(mv.trace(plain, (x,))).recompute == 0


def test_gradient_checkpointing_counts_at_every_size(tmp_path):
    sizes = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 256}
    model, far = language_model("llama", attn_implementation="eager", **sizes), tokens(1, 256)
    forward, plain = counted(lambda: model(**far)), counted(lambda: model(**far).loss.backward())
    model.gradient_checkpointing_enable()
    extra = counted(lambda: model(**far).loss.backward()) - plain
    mv.trace(model, tokens(2, 32)).save(tmp_path / "graph.json")
    graph = mv.Graph.load(tmp_path / "graph.json").at(batch=1, length=256)
    own = mv.simulate(graph)
    assert own.recompute == pytest.approx(extra / forward, abs=0.01)
    assert "model.layers.0.mlp.up_proj (again)" in own.timeline.steps.names.values


def test_a_fixed_size_is_never_sketched_and_the_graph_is_the_same(capsys):
    class Net(nn.Sequential):
        def forward(self, tokens):
            print(tokens.shape[1])
            return super().forward(tokens)

    net, inputs = Net(nn.Embedding(9, 8), nn.Linear(8, 8)), (torch.ones(2, 64, dtype=torch.int64),)
    fixed = mv.trace(net, inputs, fixed="length", batch_axis=0)
    assert set(capsys.readouterr().out.split()) == {"64"}
    with pytest.raises(mv.ShapeError, match="fixed='length'"):
        fixed.at(length=128)
    peaks = {mv.simulate(each.at(batch=7)).peak_bytes for each in (fixed, mv.trace(net, inputs))}
    assert len(peaks) == 1
