"""The example hub on loopback, with a real model, a real `openai` client and a sampler that can be watched.

Importing this skips the test module if a library is missing.
"""

import os
import socket
import threading
import time
from collections import defaultdict

import pytest
from conftest import require

import gpusample as gs

for package in ("fastapi", "llguidance"):
    pytest.importorskip(package)
httpx, openai, uvicorn = map(pytest.importorskip, ("httpx", "openai", "uvicorn"))
torch, transformers = map(pytest.importorskip, ("torch", "transformers"))

from examples.hub import scheduler, server  # noqa: E402
from examples.hub.model import Model  # noqa: E402

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
END = 2  # its stop token
PATIENCE = 300  # seconds; the machine may be busy


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def messages(question):
    return [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)


class WatchedSampler(gs.Sampler):
    """Records every row and can hold a step. It keeps each sequence, so the collector hides no leak."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.opened, self.rows, self.batch_sizes = [], defaultdict(list), []
        self.steps = defaultdict(list)  # by seed, like `rows`: indices into `batch_sizes`
        self.step_limit, self.held = float("inf"), False

    def add(self, params, prompt):
        self.opened.append(sequence := super().add(params, prompt))
        return sequence

    def step(self, logits, sequences, *, mask):
        self.held = len(self.batch_sizes) >= self.step_limit
        wait_until(lambda: len(self.batch_sizes) < self.step_limit)
        result = super().step(logits, sequences, mask=mask)
        for row, token in enumerate(result.tolist(strict=False)):
            self.rows[sequences[row].seed].append((logits[row], None if mask is None else mask[row], token))
            self.steps[sequences[row].seed].append(len(self.batch_sizes))
        self.batch_sizes.append(len(sequences))
        return result

    def allow_steps(self, count):
        self.step_limit = len(self.batch_sizes) + count

    def wait_for_hold(self):
        wait_until(lambda: self.held and len(self.batch_sizes) == self.step_limit)


class Hub:
    def __init__(self, url, sampler, requests):
        self.sampler, self.requests = sampler, requests  # the tasks that uvicorn has under way
        self.http = httpx.Client(base_url=url, timeout=PATIENCE)
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=PATIENCE)

    def ask(self, question="Count to ten.", **settings):
        return self.client.chat.completions.create(model=NAME, messages=messages(question), **settings)

    def texts(self, question, **settings):
        reply = self.ask(question, **settings)
        if not settings.get("stream"):
            return [choice.message.content for choice in reply.choices]
        parts = [choice for chunk in reply for choice in chunk.choices]
        count = settings.get("n", 1)
        return [
            "".join(part.delta.content for part in parts if part.index == index) for index in range(count)
        ]

    def memory(self):
        return self.http.get("/memory").json()

    def wait_for_sequences(self, count):
        wait_until(lambda: self.memory()["sequences"] == count)


@pytest.fixture(scope="module")
def model():
    try:
        return Model(NAME, "cuda" if torch.cuda.is_available() else "cpu")
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")


@pytest.fixture(scope="module")
def best_device():
    """Software Vulkan before the CPU, which has no device memory to yield."""
    if "vulkan" in os.environ.get("GPUSAMPLE_REQUIRE", ""):
        require("vulkan")
    device = gs.get_device()
    if device.backend != "cpu" or "GPUSAMPLE_BACKEND" in os.environ:
        return device
    return gs.get_device(next(info.label for info in gs.devices() if info.available))


@pytest.fixture
def hub(model, best_device):
    """A running hub. Whatever a test does to it, no sequence may be open afterwards."""
    sampler = WatchedSampler(model.vocab_size, backend=best_device)
    app = server.create_app(scheduler.Scheduler(model, sampler))
    runner = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=5))
    with sampler, socket.create_server(("127.0.0.1", 0)) as listener:
        hub = Hub(f"http://127.0.0.1:{listener.getsockname()[1]}", sampler, runner.server_state.tasks)
        thread = threading.Thread(target=runner.run, args=([listener],), daemon=True)
        thread.start()
        with hub.http, hub.client:
            try:
                yield hub
                sampler.allow_steps(float("inf"))
                hub.wait_for_sequences(0)
            finally:
                runner.should_exit = True
                thread.join(PATIENCE)
        for sequence in sampler.opened:
            with pytest.raises(gs.ParameterError, match="closed"):
                sequence.snapshot()
