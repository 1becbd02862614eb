import json
import subprocess
import sys
from pathlib import Path

import torch

import torch_disc

SERVER = Path(__file__).parents[1] / "forking_server.py"


def test_workers_run_compiled_code_until_the_parent_has_started_xla(tmp_path):
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.GELU()).eval(), torch.randn(256, 256)
    torch.save((model, x, model(x).detach()), tmp_path / "weights.pt")
    torch_disc.export(model, (x,), tmp_path / "model.disc")
    command = [sys.executable, "-P", SERVER, tmp_path / "weights.pt", tmp_path / "model.disc"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    early, late = json.loads(done.stdout)
    assert early == [{"compiled": True, "exported": True, "warned": False}] * 2
    assert late == [{"compiled": False, "warned": True}]
