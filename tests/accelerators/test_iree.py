"""IREE as the CPU's second compiler. test_conformance.py covers its ops."""

import importlib.metadata

import pytest
import torch
import transformers as hf

import torch_disc
from support import assert_same, compile_whole, counting
from torch_disc.errors import CompileError
from torch_disc.runtime.compilers.iree import IreeCompiler

pytestmark = pytest.mark.needs(compiler="iree")


@pytest.fixture
def modules(monkeypatch, tmp_path):
    """The StableHLO that IREE is given."""
    given, compile = [], IreeCompiler.compile
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        IreeCompiler, "compile", lambda self, p: given.append(p.stablehlo) or compile(self, p)
    )
    return given


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2"),
        (hf.AutoModelForCausalLM, "distilbert/distilgpt2"),
    ],
    ids=["MiniLM", "distilgpt2"],
)
@torch.no_grad()
def test_checkpoint(kind, name, modules):
    model, mask = kind.from_pretrained(name).eval(), torch.ones(2, 16, dtype=torch.long)
    mask[1, -3:] = 0
    inputs = {"input_ids": torch.randint(3, 1000, (2, 16)), "attention_mask": mask}
    compiled = torch.compile(model, backend="disc", options={"compiler": "iree", "fallback": False})
    assert_same(compiled(**inputs)[0], model(**inputs)[0], rtol=1e-3, atol=1e-3)
    assert sum(module.count("stablehlo.dot_general") for module in modules) >= 6 * 6
    with counting() as change:
        compiled(**inputs)
    assert (change.executions, change.input_copies) == (len(modules), 0)


@torch.no_grad()
def test_a_transformer_block_takes_any_length_in_one_executable(modules):
    config = hf.BertConfig(
        hidden_size=32, num_attention_heads=4, intermediate_size=64, attn_implementation="sdpa"
    )
    block = hf.models.bert.modeling_bert.BertLayer(config).eval()
    compiled = compile_whole(block, dynamic=None, compiler="iree")
    with counting() as change:
        for length in (9, 2, 33, 300):
            x = torch.randn(2, length, 32)
            torch._dynamo.mark_dynamic(x, 1)
            assert_same(compiled(x), block(x), rtol=1e-4, atol=1e-4)
    assert (len(modules), change.tiers, change.input_copies) == (1, {"unbounded": 4}, 0)


def test_a_rejected_unbounded_module_steps_down_to_buckets(monkeypatch):
    compile = IreeCompiler.compile

    def refuse_open_sizes(self, program):
        if "<?x" in program.stablehlo:
            raise CompileError("no")
        return compile(self, program)

    monkeypatch.setattr(IreeCompiler, "compile", refuse_open_sizes)
    x = torch.randn(11)
    with counting() as change:
        assert_same(compile_whole(lambda x: x.sum() * 7, dynamic=True, compiler="iree")(x), x.sum() * 7)
    assert change.tiers == {"bucket": 1}


def test_its_capabilities_steer_fallback():
    def function(x):
        return torch.fft.rfft(x * 2).abs(), x.double().exp()

    x = torch.randn(8)
    with counting() as change:
        assert_same(compile_whole(function)(x), function(x))
        assert_same(compile_whole(function, compiler="iree", fallback=True)(x), function(x))
    assert {"aten._fft_r2c", "aten.exp"} <= set(change.fallback_ops)
    assert "aten.mul" not in change.fallback_ops
    with pytest.raises(torch_disc.UnsupportedError, match="which the compiler lacks"):
        compile_whole(function, compiler="iree")(x)


def test_a_missing_iree_gives_the_install_command(monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(torch_disc.get_accelerator("cpu"), "_instances", {})
    monkeypatch.setattr(importlib.metadata, "version", absent)
    x = torch.randn(3)
    with pytest.warns(torch_disc.DiscWarning, match="pip install iree-base-compiler iree-base-runtime"):
        assert_same(compile_whole(torch.sin, compiler="iree", fallback=True)(x), x.sin())
