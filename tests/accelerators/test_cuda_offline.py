"""Compiles for an H100 with no card present. It needs JAX's CUDA plugin, and `--exhaustive`."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 19 }
runtime_version { major: 13 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
}
"""
# In a process of its own, where the plugin cannot disturb the other tests.
COMPILE = """
import sys
from jax.experimental import topologies
from jaxlib import _jax
from torch_disc.runtime.accelerators.cuda import XLA_FLAGS
from torch_disc.runtime.compilers.xla import FLAGS

(device,) = topologies.get_topology_desc("h100", "cuda", target_config=sys.argv[1], topology="1x1x1").devices
options = _jax.CompileOptions()
options.env_option_overrides = list({**FLAGS, **XLA_FLAGS, "xla_gpu_autotune_level": 0}.items())
from jax._src.interpreters import mlir
with mlir.make_ir_context():
    module = mlir.ir.Module.parse(sys.stdin.read())
    executable = device.client.compile(module, _jax.DeviceList((device,)), options)
print(executable.hlo_modules()[0].to_string())
"""

pytestmark = pytest.mark.exhaustive


def optimized_for_h100(stablehlo):
    environment = {**os.environ, "JAX_SKIP_CUDA_CONSTRAINTS_CHECK": "1", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", COMPILE, H100]
    done = subprocess.run(command, input=stablehlo, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_benchmarks_training_step_updates_its_state_in_place(gpu_like, monkeypatch):
    if not any("cuda" in entry.name for entry in importlib.metadata.entry_points(group="jax_plugins")):
        pytest.skip('needs `pip install ".[cuda]"`')
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setenv("BENCH_RANDOM_WEIGHTS", "1")
    from bench import workloads

    training = workloads.build("minilm-train", "cpu")
    training.step(lambda function: torch.compile(function, backend="disc", options={"fallback": False}))()
    forward, backward, update = map(optimized_for_h100, gpu_like.modules)

    for module in (forward, backward, update):
        results = len(re.findall(r"\w+\[", re.search(r"\)->(.*?)}, \w+=", module)[1]))
        assert len(re.findall(r"-alias\)", module)) == results
    # Each parameter, its two averages and its step count.
    aliased = {int(number) for number in re.findall(r": \((\d+), \{\}, \w+-alias\)", update)}
    assert len(aliased) == 4 * len(list(training.model.parameters()))
    entry = update[update.index("\nENTRY") :]
    assert (
        len(re.findall(r" parameter\(", entry)) == 5 * len(aliased) // 4
    )  # and its gradient: no destination
    assert not re.findall(r"= \w+\[\d[^=]* (?:copy|copy-start)\(|%(?:wrapped_)?copy[\w.]* = \w+\[\d", entry)
