"""Runs `gpusample serve` as a child process, on a free port of the loopback address."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import openai
import pytest

from benchmarks.engines.llama_cpp import write_random_model

ROOT = Path(__file__).parents[2]
KEY = "the-right-key"
VOCAB, END, CONTEXT = 2000, 1999, 32_768
PROMPT = "one two one two"
MESSAGES = [{"role": "user", "content": "Hello"}]


@contextlib.contextmanager
def serving(model, *options, package_folder=ROOT):
    """Gives the `process`, an openai `client`, and the `log` of what it has printed."""
    command = [sys.executable, "-m", "gpusample", "serve", model, "--port", "0", "--api-key", KEY]
    command += ["--backend", "cpu", "--set", "n_threads=1", "--set", "n_threads_batch=1", *options]
    environment = os.environ | {"PYTHONPATH": str(package_folder)}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as file:
        log = Path(file.name)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children ignore it
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        try:
            while not (url := re.search(r"http://127\.0\.0\.1:\d+/v1", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            direct = openai.DefaultHttpxClient(trust_env=False)  # through no proxy
            options = {"api_key": KEY, "max_retries": 0, "timeout": 120, "http_client": direct}
            with openai.OpenAI(base_url=url[0], **options) as client:
                yield SimpleNamespace(process=process, client=client, log=log)
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(60)
            finally:
                process.kill()


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "random.gguf"
    write_random_model(path, VOCAB, width=64, layers=1)
    return str(path)


@pytest.fixture(scope="module")
def server(model_path):
    with serving(model_path, "--set", f"n_ctx={CONTEXT}") as server:
        yield server


@pytest.fixture
def client(server):
    earlier = len(server.log.read_text())
    yield server.client
    assert "Traceback" not in server.log.read_text()[earlier:]


def complete(client, stream=False, **body):
    # A reused prefix would change the logits in their last bits.
    client.completions.create(model="", prompt="?", max_tokens=1)
    body = {"seed": 7, "max_tokens": 32} | body
    return client.completions.create(model="", prompt=PROMPT, stream=stream, extra_body=body)


def chat(client, stream=False, **body):
    body = {"seed": 7, "max_tokens": 32} | body
    return client.chat.completions.create(model="", messages=MESSAGES, stream=stream, extra_body=body)
