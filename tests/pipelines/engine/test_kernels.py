"""The Triton kernels without a GPU: run in Triton's interpreter, and compiled for real models' shapes."""

import importlib
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from layertap.pipelines import engine as engine_package
from layertap.pipelines.engine import Request, Sampler, Steering, load_model
from layertap.pipelines.engine.attention_spec import AttentionMask, AttentionSpec
from layertap.pipelines.engine.prefix_tree import PrefixTree

triton = pytest.importorskip("triton")
IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="runs in a subprocess with TRITON_INTERPRET=1")
# The limit on a thread block's shared memory, by compute capability.
SHARED_MEMORY_BYTES = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}
# Heads, KV heads, head_dim, value_dim, softcap, sinks, MLP width and vocabulary.
SHAPES = {
    "Llama-3.1-8B": (32, 8, 128, 128, None, False, 14336, 128256),
    "gpt-oss-20b": (64, 8, 64, 64, None, True, 2880, 201088),
    "Gemma-2-9B": (16, 8, 256, 256, 50.0, False, 14336, 256000),
    "Gemma-4-31B-global": (32, 4, 512, 512, None, False, 21504, 262144),
}


def test_the_interpreted_tests_pass():
    """Triton reads TRITON_INTERPRET when a kernel is defined, so they need a separate process."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "test_interpreter"]
    result = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout[-4000:]


@interpreted
@pytest.mark.filterwarnings("error:.*will be slower")
@pytest.mark.parametrize("name", ["Gemma 2", "gpt-oss", "Llama 4", "Qwen3.5", "DeepSeek-V3"])
def test_interpreter_captures_and_samples_like_transformers(
    name, checkpoint, load_reference, forward, run_capture, sequences
):
    model, module = load_model(checkpoint(name), device="cpu"), load_reference(name)
    assert model.fast, model.why_plain
    assert model.packed_backend.kernels is not None
    prompts = [sequences[2][:31], sequences[5], sequences[7]]
    for result, tokens in zip(run_capture(model, prompts, [0] * 3), prompts, strict=True):
        torch.testing.assert_close(result["residuals"], forward(module, tokens)[0], rtol=1e-3, atol=1e-3)
    # The first row stops early while its next step is already queued, and all steps are padded as for a graph.
    expected = [continue_greedily(module, forward, prompt, 2) for prompt in prompts]
    sampler = Sampler(model, 0, 1, 2, 31, stop_tokens=[expected[0][0]])
    for index, prompt in enumerate(prompts):
        sampler.add(Request(index, prompt, seed=index))
    assert {result.key: result.tokens for result in sampler.run()} == dict(enumerate([expected[0][:1], *expected[1:]]))


@interpreted
def test_interpreter_steers_padded_rows_like_the_plain_path(checkpoint, sequences):
    model, direction = load_model(checkpoint("Llama"), device="cpu"), torch.linspace(-1, 1, 96).numpy()
    steerings, results = [Steering(direction, 2, 30), Steering(direction, None)], []
    for backend in (model.packed_backend, None):
        sampler = Sampler(replace(model, packed_backend=backend), 0, 1, 2, 4, (), steerings=steerings)
        for steering in (None, *steerings):
            sampler.add(Request(steering, sequences[1], 0, steering=steering))
        results.append({result.key: result.tokens for result in sampler.run()})
    assert results[0] == results[1] and results[0][None] != results[0][steerings[0]]


def continue_greedily(module, forward, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(forward(module, tokens)[1][-1].argmax()))
    return tuple(tokens[len(prompt) :])


@interpreted
@pytest.mark.parametrize(
    ("file", "original", "replacement", "message"),
    [
        ("attention_kernel.py", "positions - window + 1", "positions - window", "tree attention kernel differs"),
        ("attention_kernel.py", "+ key_positions % PAGE_SIZE", "+ 0", "paged attention kernel differs"),
        ("elementwise_kernels.py", "- second * tl.load(sin", "+ second * tl.load(sin", "rotary kernel differs"),
        ("elementwise_kernels.py", "0.044715", "0.04", "gelu_tanh kernel differs"),
        ("draw_kernel.py", "top_p * mass", "mass", "sampling kernel differs"),
    ],
)
def test_interpreter_finds_a_planted_error(file, original, replacement, message, checkpoint, tmp_path, monkeypatch):
    source = Path(shutil.copy(Path(engine_package.__file__).with_name(file), tmp_path))
    assert original in source.read_text()
    source.write_text(source.read_text().replace(original, replacement))
    importlib.import_module(f"{engine_package.__name__}.kernels")  # So that the originals are restored afterwards.
    monkeypatch.setattr(engine_package, "__path__", [str(tmp_path), *engine_package.__path__])
    for name in ("kernels", source.stem):
        monkeypatch.delitem(sys.modules, f"{engine_package.__name__}.{name}")
        monkeypatch.delattr(engine_package, name)
    assert message in load_model(checkpoint("Mistral"), device="cpu").why_plain


@pytest.mark.skipif(IS_INTERPRETED, reason="the interpreter replaces the compiler")
@pytest.mark.parametrize("capability", SHARED_MEMORY_BYTES)
@pytest.mark.parametrize("name", SHAPES)
def test_every_kernel_compiles_and_fits_shared_memory(name, capability, monkeypatch):
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import create_function_from_signature

    from layertap.pipelines.engine import attention_kernel, draw_kernel, elementwise_kernels, kernels

    target, compiled = GPUTarget("cuda", capability, 32), []

    def compile_kernel(kernel, grid, *args, **kwargs):
        """Specialize on the arguments as a launch does."""
        backend, kwargs = make_backend(target), kwargs | {"enable_fp_fusion": True}
        bound, specialization, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *args, **kwargs
        )
        options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, options)
        source = ASTSource(kernel, signature, constants, attributes)
        compiled.append(triton.compile(source, target=target, options=vars(options)))

    for module in (attention_kernel, draw_kernel, elementwise_kernels):
        monkeypatch.setattr(module, "launch_kernel", compile_kernel)
    *dims, softcap, has_sinks, mlp_width, vocabulary = SHAPES[name]
    heads, kv_heads, head_dim, value_dim = dims
    sinks, dtype = torch.zeros(heads) if has_sinks else None, torch.bfloat16
    spec = AttentionSpec(*dims, 0.1, AttentionMask(), softcap, sinks, dtype, torch.device("cpu"))
    shapes = (heads, head_dim), (kv_heads, head_dim), (kv_heads, value_dim)
    query, key, value = (torch.zeros(2, *shape, dtype=dtype) for shape in shapes)
    kernels.build_tree_attention(PrefixTree.from_sequences([(1, 2)]))(0, spec, query, key, value)
    pages = [torch.zeros(1, *shape, dtype=dtype) for shape, _ in kernels.get_page_layouts(spec, 16)]
    positions, page_table = torch.arange(2), torch.zeros(2, 1, dtype=torch.long)
    kernels.build_paged_attention([pages], positions, page_table, 16)(0, spec, query, key, value)
    kernels.apply_rotary(query, *torch.zeros(2, 2, head_dim, dtype=dtype))
    kernels.apply_gated_activation(*torch.zeros(2, 2, mlp_width, dtype=dtype), "gelu_tanh" if softcap else "silu")
    if name == "Llama-3.1-8B":  # Only the vocabulary size varies, and this kernel is slow to compile.
        kernels.draw_tokens(torch.zeros(2, vocabulary, dtype=dtype), positions, 0.7, 0.95)
    assert len(compiled) >= 4
    assert all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= SHARED_MEMORY_BYTES[capability]
