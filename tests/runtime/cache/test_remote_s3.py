"""The remote cache against a real S3 server on the loopback address, from real processes."""

import json
import os
import socket
import subprocess
import sys

import pytest
import s3fs
from cache_scenarios import fetch_all, fetch_all_and_upload
from cache_support import Child, in_new_process
from moto.server import ThreadedMotoServer
from warm_start_scenarios import run_block

LOGIN = {"key": "dummy-key", "secret": "dummy-secret"}


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    server.stop()


@pytest.fixture(autouse=True)
def bucket(endpoint, monkeypatch, tmp_path):
    """Nothing of the user's own AWS settings, and no look-up of an instance's metadata."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": LOGIN["key"],
        "AWS_SECRET_ACCESS_KEY": LOGIN["secret"],
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "FSSPEC_CONFIG_DIR": str(tmp_path),
        "no_proxy": "127.0.0.1",
        "TORCH_DISC_REMOTE_CACHE": "s3://fleet/cache",
        "TORCH_DISC_REMOTE_CACHE_SECRET": "a dummy signing secret",
        "TORCH_DISC_REMOTE_CACHE_TIMEOUT": "60",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    files = s3fs.S3FileSystem(
        **LOGIN, endpoint_url=endpoint, skip_instance_cache=True, use_listings_cache=False
    )
    files.mkdir("fleet")
    yield files
    files.rm("fleet", recursive=True)


def cache_command(*arguments):
    command = [sys.executable, "-m", "torch_disc", "cache", *arguments, "--remote", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_a_machine_with_an_empty_disk_builds_nothing(bucket, tmp_path, monkeypatch):
    first = Child(run_block, 0).result(after_exit=True)
    monkeypatch.setenv("TORCH_DISC_CACHE_DIR", str(tmp_path / "empty"))
    monkeypatch.setenv("TORCH_DISC_REMOTE_CACHE_MODE", "readonly")
    second = in_new_process(run_block, 0)
    assert first.warnings == second.warnings == []
    assert first.stats.compiles > 0 and second.stats.executions > 0
    assert (second.stats.traces, second.stats.lowerings, second.stats.compiles) == (0, 0, 0)
    assert cache_command("verify") == {"checked": second.stats.remote_hits, "damaged": []}


def test_a_bucket_that_does_not_exist_is_not_made(bucket, monkeypatch):
    monkeypatch.setenv("TORCH_DISC_REMOTE_CACHE", "s3://mistyped/cache")
    outcome = in_new_process(fetch_all_and_upload, "a", "b")
    assert outcome.value == ["compiler"] * 2
    assert len(outcome.warnings) == 1 and "bucket does not exist" in outcome.warnings[0]
    assert not bucket.exists("mistyped")


def test_a_server_that_never_answers_lets_the_process_end(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as mute:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{mute.getsockname()[1]}")
        monkeypatch.setenv("TORCH_DISC_REMOTE_CACHE_TIMEOUT", "2")
        outcome = Child(fetch_all, "a", "b").result(after_exit=True)
    assert outcome.value == ["compiler"] * 2 and len(outcome.warnings) == 1
