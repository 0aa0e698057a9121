"""What the tests of the interface share."""

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from conftest import GPU_TARGETS, require

import gpusample as gs
from gpusample import SamplingParams
from gpusample.backends.vulkan.device import list_devices, open_device

CPU = {"backend": "cpu", "plan": "sort"}  # the plain reference
CHAT = SamplingParams(temperature=0.7, top_k=50, top_p=0.9, seed=7)
# Any error in a history, or in what is derived from it, changes these logprobs.
REMEMBERING = SamplingParams(
    repetition_penalty=1.2,
    frequency_penalty=0.15,
    presence_penalty=0.1,
    penalty_window=12,
    dry_multiplier=0.5,
    dry_allowed_length=1,
    logprobs=8,
    logprobs_mode="processed",
    seed=11,
)
# One for each way through the kernels.
MIXED = [
    CHAT,
    REMEMBERING,
    SamplingParams(seed=1),
    SamplingParams(temperature=0, seed=2),
    SamplingParams(temperature=1.5, top_p=0.95, seed=3),
    SamplingParams(min_p=0.05, logprobs=3, seed=4),
    SamplingParams(typical_p=0.8, xtc_probability=0.5, xtc_threshold=0.02, seed=5),
    SamplingParams(top_k=1000, frequency_penalty=0.5, no_repeat_ngram_size=3, logit_bias={0: 1.5}, seed=6),
]
# One for each rule that steers by the history or a running value. Any error in that shows in the logprobs.
_SHOWING = REMEMBERING.replace(dry_multiplier=0)
STEERING = [
    _SHOWING.replace(mirostat_tau=3, mirostat_eta=0.4),
    _SHOWING.replace(adaptive_target=0.3, top_k=12, forced_ids={2: 1}, logprob_token_ids=[0, 3]),
    CHAT.replace(
        thinking_budget=1, thinking_start_ids=[1], thinking_end_ids=[2, 3], loop_max_period=3, loop_count=2
    ),
    _SHOWING.replace(sequence_bias=[([0, 1], 3), ([1, 0, 1], -1), ([2, 2], 2)], begin_suppress_ids=[1]),
    CHAT.replace(stages=[gs.stage(lambda s: s.first(2 + s.position), name="widening")()]),
    SamplingParams(top_p=0.9, seed=3),
]
FIELDS = ("tokens", "status", "counts", "logprobs", "ranks", "top_ids", "top_logprobs", "id_logprobs")
FIELDS += ("kept", "kept_counts", "entropy", "path")


def random_logits(seed, *shape):
    return np.random.default_rng(seed).normal(0, 2, shape).astype(np.float32)


def mask_words(allowed):
    """A bool mask as int32 words, whose spare bits are set."""
    padding = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    padded = np.pad(allowed, padding, constant_values=True)
    return np.packbits(padded, axis=-1, bitorder="little").view(np.int32)


def allowed_by(words, vocab_size):
    """Mask words as bools."""
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=-1, bitorder="little").astype(bool)
    assert not bits[..., vocab_size:].any()
    return bits[..., :vocab_size]


def add_all(sampler, all_params=MIXED, prompt=(0, 1, 0, 1, 0)):
    return [sampler.add(params, prompt) for params in all_params]


def histories(sequences):
    return [sequence.tokens for sequence in sequences]


def on_host(array):
    if hasattr(array, "cpu"):
        return array.cpu().numpy()
    return array.get() if hasattr(array, "get") else array


def bits_of(result):
    """Every field of a `Result` or `Verified` that is promised bit for bit."""
    arrays = {name: getattr(result, name, None) for name in FIELDS}
    return {
        name: on_host(array).view(np.int32).tolist() for name, array in arrays.items() if array is not None
    }


def assert_same(result, expected):
    got, wanted = bits_of(result), bits_of(expected)
    assert got.keys() == wanted.keys(), f"fields {list(got)}, expected {list(wanted)}"
    for name in wanted:
        np.testing.assert_array_equal(got[name], wanted[name], err_msg=name)
    assert result.tolist(strict=False) == expected.tolist(strict=False)
    if getattr(expected, "probs", None) is not None:
        np.testing.assert_allclose(on_host(result.probs), on_host(expected.probs), rtol=0, atol=1e-5)


@contextlib.contextmanager
def refused(name):
    with pytest.raises(gs.ParameterError) as caught:
        yield caught
    assert caught.value.name == name, f"refused as {caught.value.name}: {caught.value}"
    assert name in str(caught.value)


class Twins:
    """A sampler under test, and the same sequences on the CPU."""

    def __init__(self, options, vocab_size, all_params=MIXED, prompt=(0, 1, 0, 1, 0)):
        self.sampler, self.oracle = gs.Sampler(vocab_size, **options), gs.Sampler(vocab_size, **CPU)
        self.sequences = add_all(self.sampler, all_params, prompt)
        self.expected = add_all(self.oracle, all_params, prompt)
        self.vocab_size, self.steps = vocab_size, 0

    def fresh_logits(self, *positions):
        self.steps += 1
        return random_logits(self.steps, len(self.sequences), *positions, self.vocab_size)

    def step(self, logits=None, place=np.asarray, **options):
        logits = self.fresh_logits() if logits is None else logits
        result = self.sampler.step(place(logits), self.sequences, **options)
        assert_same(result, self.oracle.step(logits, self.expected, **options))
        return result

    def verify(self, logits, drafts, **options):
        result = self.sampler.verify(logits, self.sequences, drafts, **options)
        assert_same(result, self.oracle.verify(logits, self.expected, drafts, **options))
        return result

    def accept(self, tokens):
        self.sampler.accept(self.sequences, tokens)
        self.oracle.accept(self.expected, tokens)

    def rewind(self, counts):
        self.sampler.rewind(self.sequences, counts)
        self.oracle.rewind(self.expected, counts)

    def check(self):
        """The histories agree, and so does the next step."""
        assert histories(self.sequences) == histories(self.expected)
        self.step()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.sampler.close()


def open_vulkan(runtime):
    """One more handle for the default Vulkan device, with GPUSAMPLE_VULKAN set to this."""
    index = require("vulkan").info.index
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GPUSAMPLE_VULKAN", runtime)
        return open_device(list_devices()[index])


def kompute_tensor(values):
    """A tensor of the shared manager that holds these bytes, on the device only."""
    manager = require("vulkan").manager
    kp = importlib.import_module("kp")
    raw = np.ascontiguousarray(values).tobytes()
    tensor = manager.tensor_t(np.frombuffer(raw + bytes(-len(raw) % 4), np.uint32).copy())
    manager.sequence().eval(kp.OpTensorSyncDevice([tensor]))
    tensor.data()[:] = 0
    return tensor


def on_device(backend, values):
    """The array where this backend reads it in place."""
    device = require(backend)
    if device.info.runtime == "direct":
        pytest.skip("without Kompute, Vulkan reads no array in place")
    if backend == "vulkan":
        return device.view(kompute_tensor(values), values.shape, values.dtype.name)
    return importlib.import_module("cupy").asarray(values) if backend == "cuda" else values


def require_hardware(backend):
    device = require(backend)
    if device.info.kind == "software":
        pytest.skip(f"{device.name} is no real GPU")
    return device


def long_targets(plans=("select", "sort")):
    """Parameters for a slow test, marked so that `-m gpu` selects just the runs on a real GPU."""
    targets = [("cpu", "auto", False)]
    targets += [(backend, plan, True) for backend, plan in GPU_TARGETS if plan in plans]
    targets += [("vulkan", plan, False) for plan in plans]
    return [
        pytest.param(
            (backend, plan, real),
            id=f"{backend}-{plan}" + "-software" * (backend == "vulkan" and not real),
            marks=[pytest.mark.slow, *[pytest.mark.gpu] * real],
        )
        for backend, plan, real in targets
    ]


def long_options(long_target):
    backend, plan, real = long_target
    if real:
        require_hardware(backend)
    elif require(backend).info.kind not in ("software", "cpu"):
        pytest.skip("the default Vulkan device is a real GPU")
    return {"backend": backend, "plan": plan}


def run_isolated(function, *arguments, env=None, launcher=(), timeout=300):
    """Calls a test module's function in a process of its own, and returns what that printed."""
    module = function.__module__
    code = f"import {module}; {module}.{function.__name__}(*{arguments!r})"
    environment = {name: value for name, value in os.environ.items() if name != "GPUSAMPLE_BACKEND"}
    environment |= env or {}
    folders = [
        environment.get("PYTHONPATH"),
        str(Path(__file__).parent),
        str(Path(sys.modules[module].__file__).parent),
    ]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
    done = subprocess.run(
        [*launcher, sys.executable, "-X", "faulthandler", "-c", code],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, (
        f"exit status {done.returncode}\n{done.stdout[:3000]}\n{done.stdout[3000:][-3000:]}"
    )
    return done.stdout
