"""Every kind of array, type and layout gives what the same values give as plain float32 on the CPU."""

import importlib.util

import numpy as np
import pytest
from conftest import require
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    assert_same,
    histories,
    kompute_tensor,
    mask_words,
    on_device,
    on_host,
    random_logits,
    refused,
    run_isolated,
)

import gpusample as gs

VOCAB = 1031
ROWS = len(MIXED)
# Multiples of 1/16 below 16 are exact in every float type.
LOGITS = np.round(random_logits(0, ROWS, VOCAB) * 16) / 16
ALLOWED = np.random.default_rng(1).random((ROWS, VOCAB)) < 0.5
FLOAT_TYPES = ["float32", "float16", "bfloat16"]


def expected(logits=LOGITS, **options):
    return gs.sample(np.array(logits, np.float32), MIXED, **options, **CPU)


def numpy_type(name):
    return pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)


class Kind:
    """An array library, on one device."""

    def __init__(self, name):
        self.name = name
        if name in ("cupy", "torch_gpu"):
            require("cuda")
        self.module = pytest.importorskip(name.removesuffix("_gpu"))

    def __call__(self, values, dtype=None):
        dtype = dtype or values.dtype.name
        if self.name.startswith("torch"):
            tensor = self.module.from_numpy(values.copy()).to(getattr(self.module, dtype))
            return tensor.cuda() if self.name == "torch_gpu" else tensor
        return self.module.array(values.astype(numpy_type(dtype)))

    def bytes_of(self, array):
        return on_host(array.view(self.module.uint8)).tobytes()


@pytest.fixture(
    params=["numpy", "torch", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch_gpu"))]
)
def kind(request):
    return Kind(request.param)


def layouts(place, values, filler):
    """Views that hold `values`, by name, each with the allocation that it lies in."""
    rows, width = values.shape
    for left, right in [
        (0, 0),
        (1, 0),
        (2, 1),
        (3, 7),
        (0, -width % 8),
        (8, -width % 8),
        (1, -width % 8 + 7),
    ]:
        whole = place(np.pad(values, [(1, 1), (left, right)], constant_values=filler))
        yield f"margins of {left} and {right}", whole[1:-1, left : left + width], whole
    whole = place(np.pad(values, [(0, 0), (0, 70)], constant_values=filler))
    yield "padded", whole, whole
    whole = place(np.ascontiguousarray(values.T))
    yield "transposed", whole.T, whole
    spread = np.full((2 * rows, 2 * width), filler, values.dtype)
    spread[::2, :width] = values
    whole = place(spread)
    yield "every other row", whole[::2, :width], whole
    spread[::2, ::2] = values
    whole = place(spread)
    yield "every other column", whole[::2, ::2], whole


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_logits_are_read_in_any_layout_and_never_written(target, kind, dtype):
    wanted = expected()
    for name, view, whole in layouts(lambda values: kind(values, dtype), LOGITS, np.nan):
        print(name)
        before = kind.bytes_of(whole)
        assert_same(gs.sample(view, MIXED, vocab_size=VOCAB, **target), wanted)
        assert kind.bytes_of(whole) == before


@pytest.mark.parametrize("words", [False, True], ids=["bool", "words"])
def test_masks_are_read_in_any_layout_and_never_written(target, kind, words):
    logits, wanted = kind(LOGITS), expected(mask=ALLOWED)
    assert ALLOWED[range(ROWS), wanted.tokens].all()
    values = mask_words(ALLOWED) if words else ALLOWED
    for name, view, whole in layouts(kind, values, -1 if words else True):
        print(name)
        before = kind.bytes_of(whole)
        assert_same(gs.sample(logits, MIXED, mask=view, **target), wanted)
        assert kind.bytes_of(whole) == before
    assert_same(gs.sample(LOGITS, MIXED, mask=kind(values), **target), wanted)
    assert_same(gs.sample(logits, MIXED, mask=values, **target), wanted)
    for shared in (values[0], values[:1]):
        assert_same(gs.sample(logits, MIXED, mask=kind(shared), **target), expected(mask=ALLOWED[[0] * ROWS]))


def test_one_row_may_stand_for_all(target, kind):
    logits, mask = (kind.module.broadcast_to(kind(each[0]), (ROWS, VOCAB)) for each in (LOGITS, ALLOWED))
    wanted = expected(LOGITS[[0] * ROWS], mask=ALLOWED[[0] * ROWS])
    assert_same(gs.sample(logits, MIXED, mask=mask, **target), wanted)
    constant = kind.module.broadcast_to(kind(LOGITS[:, :1]), (ROWS, VOCAB))
    assert_same(gs.sample(constant, MIXED, **target), expected(LOGITS[:, [0] * VOCAB]))


def test_results_are_of_the_logits_kind_and_on_their_device(backend, kind):
    logits = kind(LOGITS, "float64")
    with Twins({"backend": backend}, VOCAB) as twins:
        result = twins.step(LOGITS, lambda _: logits, return_probs=True)
    typed = [(array, "int32") for array in (result.tokens, result.status, result.ranks, result.top_ids)]
    typed += [(array, "float32") for array in (result.logprobs, result.top_logprobs, result.probs)]
    typed += [
        (function(logits, CHAT, backend=backend), "float32") for function in (gs.probs, gs.filter_logits)
    ]
    for array, dtype in typed:
        assert type(array) is type(logits)
        assert getattr(array, "device", None) == getattr(logits, "device", None)
        assert (on_host(array).dtype, len(array)) == (dtype, ROWS)


def test_unconditional_logits_may_differ_in_type_and_place(target, kind):
    guided = [params.replace(guidance_scale=1.5) for params in MIXED]
    other = LOGITS[::-1]
    wanted = gs.sample(LOGITS, guided, unconditional=other, **CPU)
    for logits, unconditional in [
        (kind(LOGITS), kind(other)),
        (kind(LOGITS, "float16"), kind(other)),
        (kind(LOGITS), other.astype(np.float16)),
        (kind(LOGITS, "float16"), kind(np.pad(other, [(0, 0), (1, 2)]), "float16")[:, 1:]),
    ]:
        assert_same(gs.sample(logits, guided, unconditional=unconditional, **target), wanted)


def test_host_oddities(target):
    unaligned = np.frombuffer(b"\0" + LOGITS.tobytes(), np.float32, offset=1).reshape(LOGITS.shape)
    backwards = LOGITS[::-1, ::-1].copy()[::-1, ::-1]
    for logits in (LOGITS.tolist(), list(LOGITS), LOGITS.astype(">f4"), unaligned, backwards):
        result = gs.sample(logits, MIXED, **target)
        assert type(result.tokens) is np.ndarray
        assert_same(result, expected())
    assert gs.sample([0.0, 1e300, 5.0], CHAT, **target).tolist() == [1]
    assert gs.sample([0, 50, 1], CHAT, mask=[True, False, False], **target).tolist() == [0]


def test_tensors_from_autograd_and_inference_mode(backend, kind):
    if not kind.name.startswith("torch"):
        pytest.skip("only PyTorch has these")
    assert_same(gs.sample(kind(LOGITS).requires_grad_() * 1, MIXED, backend=backend), expected())
    with kind.module.inference_mode():
        result = gs.sample(kind(LOGITS), MIXED, backend=backend)
    assert_same(result, expected())
    assert result.tokens.clamp_(min=0).tolist() == expected().tolist()


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_dlpack_array_is_answered_in_numpy(backend, kind):
    result = gs.sample(OnlyDlpack(kind(LOGITS)), MIXED, backend=backend)
    assert type(result.tokens) is np.ndarray
    assert_same(result, expected())


def sample_from_jax():
    import jax.numpy as jnp

    for dtype in FLOAT_TYPES:
        result = gs.sample(jnp.asarray(LOGITS, dtype), MIXED, mask=jnp.asarray(ALLOWED))
        assert type(result.tokens) is np.ndarray
        assert_same(result, expected(mask=ALLOWED))


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays():
    run_isolated(sample_from_jax, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"})


def test_host_inputs_may_be_refilled_at_once(target):
    logits, mask, tokens = np.empty_like(LOGITS), np.empty_like(mask_words(ALLOWED)), np.empty(ROWS, np.int32)
    prompt = np.arange(5, dtype=np.int32)
    with Twins(target, VOCAB, prompt=prompt) as twins:
        twins.expected = [twins.oracle.add(params, range(5)) for params in MIXED]
        prompt[:] = 9
        pairs = []
        for step in range(6):
            logits[:], mask[:], tokens[:] = twins.fresh_logits(), mask_words(np.roll(ALLOWED, step)), step
            wanted = twins.oracle.step(logits, twins.expected, mask=mask)
            twins.oracle.accept(twins.expected, tokens.tolist())
            pairs.append((twins.sampler.step(logits, twins.sequences, mask=mask), wanted))
            logits[:], mask[:] = np.nan, 0
            twins.sampler.accept(twins.sequences, tokens)
            tokens[:] = 77
        for result, wanted in pairs:
            assert_same(result, wanted)
        twins.check()


def edit_with(twins, place):
    """Accepts, rewinds and verifies with integers that `place` has put somewhere."""
    sampler, sequences = twins.sampler, twins.sequences
    sampler.accept(sequences, place([4, -1, 6]))
    sampler.accept(sequences, place([[1, -1, 2], [3, 3, 3], [-1, -1, 5000]]))
    sampler.rewind(sequences, place([1, 0, 2]))
    assert histories(sequences) == [[4, 1], [3, 3, 3], []]
    twins.oracle.accept(twins.expected, [[4, 1, -1], [3, 3, 3], [-1, -1, -1]])
    logits, drafts = twins.fresh_logits(3), [[7, 7], [7, 8], [-1, 7]]
    logits[:, :, 7] = 60
    result = sampler.verify(logits, sequences, place(drafts))
    assert_same(result, twins.oracle.verify(logits, twins.expected, drafts))
    assert result.counts.tolist() == [3, 2, 1]
    twins.check()


@pytest.mark.parametrize("dtype", ["int32", "int64", "int16"])
def test_tokens_and_counts_of_any_integer_type(backend, kind, dtype):
    def strided(values):
        return kind(np.stack([values, values], axis=-1), dtype)[..., 1]

    for place in (lambda values: kind(np.array(values), dtype), strided):
        with Twins({"backend": backend}, 40, [REMEMBERING] * 3) as twins:
            edit_with(twins, place)


def test_device_tokens_and_counts_are_clamped_not_trusted(gpu_backend):
    def place(values):
        return on_device(gpu_backend, np.array(values, np.int32))

    with Twins({"backend": gpu_backend}, 40, [REMEMBERING] * 3) as twins:
        edit_with(twins, place)
        positions = [sequence.position for sequence in twins.expected]
        twins.sampler.rewind(twins.sequences, place([2**31 - 1, positions[1] + 1, -5]))
        twins.sampler.accept(twins.sequences, place([-7, -(2**31), 2**31 - 1]))
        twins.oracle.rewind(twins.expected, [*positions[:2], 0])
        twins.oracle.accept(twins.expected, [-1, -1, 2**31 - 1])
        twins.check()


@pytest.mark.kompute
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("plan", ["select", "sort"])
def test_vulkan_tensors_are_read_in_place(plan, dtype):
    device = require("vulkan")
    values = np.pad(LOGITS, [(0, 0), (0, 2)], constant_values=np.nan).astype(numpy_type(dtype))
    tensor = kompute_tensor(values)
    logits = device.view(tensor, values.shape, dtype)
    for mask in (ALLOWED, on_device("vulkan", ALLOWED), on_device("vulkan", mask_words(ALLOWED))):
        assert_same(gs.sample(logits, MIXED, mask=mask, vocab_size=VOCAB, plan=plan), expected(mask=ALLOWED))
    device.manager.sequence().eval(importlib.import_module("kp").OpTensorSyncLocal([tensor]))
    assert tensor.data().tobytes() == values.tobytes()


@pytest.mark.kompute
def test_another_vulkan_tensor_of_the_same_shape_is_not_mistaken_for_the_last():
    require("vulkan")
    with Twins({"backend": "vulkan"}, 40) as twins:
        for _ in range(20):
            twins.step(place=lambda logits: on_device("vulkan", logits))


@pytest.mark.kompute
def test_a_vulkan_tensor_that_cannot_be_read_is_refused():
    device = require("vulkan")
    tensor = kompute_tensor(LOGITS)
    for shape, dtype in [((ROWS + 1, VOCAB), "float32"), ((-1, VOCAB), "float32"), ((1, VOCAB), "float64")]:
        with pytest.raises(gs.ParameterError):
            device.view(tensor, shape, dtype)
    view = device.view(tensor, LOGITS.shape, "float32")
    with refused("logits"):
        gs.sample(tensor)
    with refused("logits"):
        gs.sample(view, **CPU)
    assert_same(gs.sample(view, MIXED), expected())
    tensor.destroy()
    with refused("logits"):
        gs.sample(view, MIXED)
