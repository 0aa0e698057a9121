"""When kernels are compiled, and what a user is told meanwhile."""

import logging
import threading

import numpy as np
import pytest
from conftest import require
from support import CHAT, MIXED, add_all, random_logits

import gpusample as gs
from gpusample import parity
from gpusample.backends import base
from gpusample.cli import main

VOCAB = 3000


@pytest.fixture
def compiled(gpu_backend, pretend):
    """The kernels compiled from here on, by a device that has forgotten all that sample."""
    device, kernels = require(gpu_backend), []
    known, build = dict(device._compiled), device._build
    pretend(device, "_compiled", {kernel: known[kernel] for kernel in known if kernel.name == "copy"})
    pretend(device, "_build", lambda kernel: kernels.append(kernel) or known.get(kernel) or build(kernel))
    return kernels


@pytest.fixture
def slow_compiler(gpu_backend, compiled, pretend):
    """No compile ends before something was logged about it."""
    device, logged = require(gpu_backend), threading.Event()
    build, handler = device._build, logging.Handler(logging.INFO)
    handler.emit = lambda _: logged.set()
    pretend(base, "_PROGRESS_SECONDS", 0.01)
    pretend(device, "_build", lambda kernel: logged.wait(30) and build(kernel))
    logging.getLogger("gpusample").addHandler(handler)
    yield
    logging.getLogger("gpusample").removeHandler(handler)


def test_a_first_chat_token_compiles_only_the_smallest_variants(gpu_backend, compiled):
    gs.sample(random_logits(0, VOCAB), CHAT, backend=gpu_backend).tolist()
    drawing = {kernel.name: kernel.variant for kernel in compiled if kernel.name != "copy"}
    assert drawing == {"prepare": "ONLY_FLOAT32", "bounded": "", "general": ""}


@pytest.mark.long
def test_nothing_compiles_after_warm_up(gpu_backend, compiled):
    with gs.Sampler(VOCAB, backend=gpu_backend) as sampler:
        sampler.warm_up()
        assert compiled
        compiled.clear()
        sequences, logits = add_all(sampler), random_logits(0, len(MIXED), 2, VOCAB)
        sampler.step(logits[:, 0], sequences, return_probs=True)
        sampler.verify(logits, sequences, [[1]] * len(MIXED))
        sampler.accept(sequences, np.ones((len(MIXED), 5000), np.int32))
        sampler.rewind(sequences, 2)
        sequences[0].fork().snapshot()
    for name, case in parity.CASES.items():
        if name.startswith("variants/"):
            parity.run(case, backend=gpu_backend, plan="auto")
    assert compiled == []


def test_a_long_compile_is_logged(gpu_backend, slow_compiler, caplog):
    caplog.set_level(logging.INFO, "gpusample")
    gs.sample(random_logits(0, VOCAB), CHAT, backend=gpu_backend).tolist()
    assert caplog.messages[0].startswith(f"Compiling kernels for {require(gpu_backend).label}: 0 of ")


def test_the_command_line_shows_a_long_compile(gpu_backend, slow_compiler, tmp_path, capsys):
    np.save(tmp_path / "logits.npy", [1.0, 3.0, 2.0])
    assert main(["sample", str(tmp_path / "logits.npy"), "--top-k", "1", "--backend", gpu_backend]) == 0
    out, err = capsys.readouterr()
    assert out.startswith('{"tokens": [1]')
    assert err.startswith("Compiling kernels for ")
