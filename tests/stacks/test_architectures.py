"""No false alarm and no changed weight on code that was written without trainsan in mind."""

import pytest
import torch
import transformers
from loops import fit, loader, seed, streams
from runs import watched
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "dim", "embedding_size", "word_embed_proj_dim"], 16
    ),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "d_inner", "hidden_dim"], 24),
    **dict.fromkeys(["encoder_ffn_dim", "decoder_ffn_dim", "moe_intermediate_size"], 24),
    **dict.fromkeys(
        ["num_hidden_layers", "encoder_layers", "decoder_layers", "num_decoder_layers"], 2
    ),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "decoder_attention_heads"], 2),
    **dict.fromkeys(["head_dim", "d_kv", "rotary_dim", "d_head", "attention_window"], 8),
    **dict.fromkeys(["encoder_layerdrop", "layerdrop"], 0.3),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 0,
    "vocab_size": 50,
    "num_local_experts": 4,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "image_size": 32,
    "patch_size": 8,
}
CAUSAL = "gpt2 llama mistral mixtral qwen2 gemma2 phi gpt_neox gptj opt bloom falcon olmo mamba"
MASKED = "bert roberta distilbert albert electra deberta-v2 mpnet longformer"
PAIRED = "t5 bart pegasus switch_transformers"
VISION = "vit resnet convnext mobilenet_v2"
MODELS = [
    (head, name)
    for head, names in (
        ("CausalLM", CAUSAL),
        ("MaskedLM", MASKED),
        ("Seq2SeqLM", PAIRED),
        ("ImageClassification", VISION),
    )
    for name in names.split()
]
NARROW = {
    "resnet": {"hidden_sizes": [8] * 4, "depths": [1] * 4},
    "mobilenet_v2": {"depth_multiplier": 0.25},
}
NARROW["convnext"] = {**NARROW["resnet"], "patch_size": 2}


def architecture(head, name):
    defaults = transformers.AutoConfig.for_model(name)
    fixed = lambda key: isinstance(getattr(type(defaults), key, None), property)  # noqa: E731
    sizes = {key: size for key, size in SMALL.items() if hasattr(defaults, key) and not fixed(key)}
    config = transformers.AutoConfig.for_model(name, **{**sizes, **NARROW.get(name, {})})
    config.decoder_start_token_id = 0
    model = getattr(transformers, f"AutoModelFor{head}").from_config(config).train()
    if head == "ImageClassification":
        data = loader(torch.rand(12, 3, 32, 32), torch.randint(2, (12,)), size=4)
        return fit(model, data, lambda x, y: model(pixel_values=x, labels=y).loss)
    ids = torch.randint(3, 50, (12, 8)) * (torch.arange(8) < torch.randint(3, 9, (12, 1)))

    def loss(ids):
        return model(
            ids, attention_mask=(ids > 0).long(), labels=ids.masked_fill(ids == 0, -100)
        ).loss

    return fit(model, loader(ids, size=4, shuffle=True), loss)


def assert_unchanged(folder, train):
    def seeded():
        seed()
        return train(), streams()

    bare = seeded()
    for accelerator_path in (False, True):
        run = watched(folder, seeded, accelerator_path=accelerator_path)
        assert (run.error, run.findings, run.report["watched"]["steps"]) == (None, [], 3)
        assert run.result == bare


@pytest.mark.parametrize(("head", "name"), MODELS)
def test_transformers(tmp_path, head, name):
    assert_unchanged(tmp_path, lambda: architecture(head, name))


CAUSAL_MASK = nn.Transformer.generate_square_subsequent_mask(5)
LAYERS = {
    "rnn": (lambda: nn.RNN(8, 8, 2, dropout=0.2), lambda m, x: m(x)[0]),
    "gru": (lambda: nn.GRU(8, 8, bidirectional=True), lambda m, x: m(x)[1]),
    "lstm": (lambda: nn.LSTM(8, 8, proj_size=4), lambda m, x: m(x)[0]),
    "cell": (lambda: nn.LSTMCell(8, 8), lambda m, x: m(x[1], m(x[0]))[0]),
    "attention": (
        lambda: nn.MultiheadAttention(8, 2, 0.1, batch_first=True),
        lambda m, x: m(x, x, x, attn_mask=CAUSAL_MASK)[0],
    ),
    "transformer": (
        lambda: nn.Transformer(8, 2, 1, 1, 16, batch_first=True),
        lambda m, x: m(x, x, tgt_mask=CAUSAL_MASK),
    ),
    "sparse table": (
        lambda: nn.Embedding(9, 4, 0, 1.0, sparse=True),
        lambda m, x: m((x * 9).long()),
    ),
    "sparse bag": (lambda: nn.EmbeddingBag(9, 4, sparse=True), lambda m, x: m((x[0] * 9).long())),
    "sparse input": (
        lambda: nn.Linear(8, 8),
        lambda m, x: torch.sparse.mm(x[0].to_sparse(), m.weight),
    ),
    "lazy": (lambda: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(4)), lambda m, x: m(x)),
    "spectral norm": (
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
        lambda m, x: m(x),
    ),
    "adaptive softmax": (
        lambda: nn.AdaptiveLogSoftmaxWithLoss(8, 9, [4], 2.0),
        lambda m, x: m(x[0], (x[1, :, 0] * 9).long()).loss,
    ),
    "observer": (
        lambda: nn.Sequential(nn.Linear(8, 8), torch.ao.quantization.FakeQuantize()),
        lambda m, x: m(x),
    ),
}


@pytest.mark.parametrize("name", LAYERS)
def test_torch_layers(tmp_path, name):
    def train():
        model = LAYERS[name][0]()
        loss = lambda x: LAYERS[name][1](model, x).pow(2).mean()  # noqa: E731
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        return fit(model, loader(torch.rand(12, 5, 8), size=4), loss, optimizer)

    assert_unchanged(tmp_path, train)
