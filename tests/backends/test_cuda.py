"""Graphs, streams and waits on CUDA, through PyTorch and through CuPy."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import require
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    STEERING,
    Twins,
    add_all,
    assert_same,
    histories,
    mask_words,
    on_host,
    random_logits,
    refused,
)

import gpusample as gs

pytestmark = pytest.mark.gpu

VOCAB = 1031
ROWS = len(MIXED)
CUDA = {"backend": "cuda"}
CYCLES_PER_MS = 2_000_000
SPIN = """
extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


class TorchKit:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        self.synchronize = self.torch.cuda.synchronize

    def array(self, values):
        return self.torch.from_numpy(np.array(values)).cuda()

    def stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def capture(self, function):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            returned = function()
        return returned, graph.replay

    def sleep(self, milliseconds):
        self.torch.cuda._sleep(milliseconds * CYCLES_PER_MS)

    def busy(self):
        return not self.torch.cuda.current_stream().query()


class CuPyKit:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self.array, self.synchronize = self.cupy.array, self.cupy.cuda.runtime.deviceSynchronize
        self.spin = self.cupy.RawKernel(SPIN, "spin")

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def capture(self, function):
        self.synchronize()
        with self.stream() as stream:
            stream.begin_capture()
            try:
                returned = function()
            finally:
                graph = stream.end_capture()
        return returned, graph.launch

    def sleep(self, milliseconds):
        self.spin((1,), (1,), (np.int64(milliseconds * CYCLES_PER_MS),))

    def busy(self):
        return not self.cupy.cuda.get_current_stream().done


@pytest.fixture(params=[TorchKit, CuPyKit], ids=["torch", "cupy"])
def kit(request):
    require("cuda")
    kit = request.param()
    yield kit
    kit.synchronize()


@pytest.fixture(params=["select", "sort"])
def twins(request, kit):
    with Twins(CUDA | {"plan": request.param}, VOCAB) as twins:
        yield twins


def full_batch(twins, max_history=256):
    batch = twins.sampler.batch(ROWS, like=MIXED, max_history=max_history)
    batch.assign(twins.sequences)
    return batch


def repetitive_logits(twins, *positions):
    """Few tokens are likely, so penalties and DRY have something to act on."""
    logits = twins.fresh_logits(*positions)
    logits[..., :4] += 10
    return logits


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_64_replays_equal_64_plain_steps(kit, twins, dtype):
    batch = full_batch(twins)
    logits, mask = kit.array(np.zeros((ROWS, VOCAB), dtype)), kit.array(mask_words(np.ones(VOCAB, bool)))
    result, replay = kit.capture(lambda: twins.sampler.step(logits, batch, mask=mask, return_probs=True))
    assert histories(twins.sequences) == [[]] * ROWS
    for step in range(64):
        values, allowed = repetitive_logits(twins).astype(dtype), np.arange(VOCAB) % 7 != step % 7
        logits[...], mask[...] = kit.array(values), kit.array(mask_words(allowed))
        replay()
        expected = twins.oracle.step(values, twins.expected, mask=allowed, return_probs=True)
        assert result.tolist() == expected.tolist()
        assert_same(result, expected)
        assert_same(result.numpy(), expected)
    batch.close()
    twins.check()


def test_a_graph_may_feed_its_tokens_back_and_run_until_it_is_full(kit, twins):
    batch = full_batch(twins, max_history=5 + 64)
    table = random_logits(0, VOCAB, VOCAB)
    table[:, :4] += 8
    model, last = kit.array(table), kit.array(np.zeros(ROWS, np.int64))

    def decode():
        result = twins.sampler.step(model[last], batch)
        last[...] = result.tokens.clip(0, VOCAB - 1)
        return result

    decode()  # loads the framework's own kernels
    result, replay = kit.capture(decode)
    for _ in range(70):
        replay()
    tokens = [0] * ROWS
    for _ in range(64):
        tokens = twins.oracle.step(table[tokens], twins.expected).tolist()
    assert histories(twins.sequences) == histories(twins.expected)
    assert on_host(result.status).tolist() == [gs.Status.FULL] * ROWS


def test_the_host_may_change_anything_between_replays(kit, twins):
    sampler, oracle, batch = twins.sampler, twins.oracle, full_batch(twins)
    logits = kit.array(twins.fresh_logits())
    result, replay = kit.capture(lambda: sampler.step(logits, batch))
    pairs = list(zip(twins.sequences, twins.expected, strict=True))

    def check():
        for _ in range(3):
            values = repetitive_logits(twins)
            logits[...] = kit.array(values)
            replay()
            live = [row for row, pair in enumerate(pairs) if pair]
            expected = oracle.step(values[live], [pairs[row][1] for row in live])
            tokens = np.full(ROWS, -1)
            tokens[live] = expected.tokens
            assert result.tolist() == tokens.tolist()
            np.testing.assert_array_equal(on_host(result.logprobs)[live], expected.logprobs)

    check()
    pairs.reverse()
    pairs[2] = None
    batch.assign([pair and pair[0] for pair in pairs])
    check()
    for sequence in pairs[0]:
        sequence.update(REMEMBERING.replace(logit_bias=dict.fromkeys(range(4, VOCAB), 3.0)))
    check()
    pairs[1][0].close()
    pairs[1] = None
    check()
    # Enough newcomers, in a larger call, to move every allocation that can move.
    crowd = add_all(sampler, [REMEMBERING] * 300, prompt=np.arange(5000) % VOCAB)
    sampler.step(kit.array(random_logits(0, 300, VOCAB)), crowd)
    check()
    for sequence in crowd:
        sequence.close()
    sampler.trim()
    check()
    pairs[1] = tuple(each.add(REMEMBERING, [2, 3], tokens=[2, 3, 2]) for each in (sampler, oracle))
    batch.assign([pair and pair[0] for pair in pairs])
    check()
    for each, sequence in zip((sampler, oracle), pairs[0], strict=True):
        each.rewind([sequence], [4])
        each.accept([sequence], [[1, 2]])
    check()
    assert all(sequence.tokens == expected.tokens for sequence, expected in filter(None, pairs))


def test_assign_waits_its_turn_behind_replays_on_another_stream(kit, twins):
    batch, values = full_batch(twins), repetitive_logits(twins)
    logits = kit.array(values)
    _, replay = kit.capture(lambda: twins.sampler.step(logits, batch))
    with kit.stream():
        for order in (1, -1, 1, -1):
            batch.assign(twins.sequences[::order])
            kit.sleep(5)
            replay()
            twins.oracle.step(values, twins.expected[::order])
        assert histories(twins.sequences) == histories(twins.expected)


@pytest.mark.parametrize("with_probs", [False, True])
def test_a_captured_verify_equals_plain_ones(kit, twins, with_probs):
    batch, rng = full_batch(twins), np.random.default_rng(0)
    q = np.zeros((ROWS, 3, VOCAB), np.float32)
    q[..., :4] = 0.25
    host_q, device_q = (q, kit.array(q)) if with_probs else (None, None)
    logits, drafts = kit.array(twins.fresh_logits(4)), kit.array(np.zeros((ROWS, 3), np.int64))
    result, replay = kit.capture(lambda: twins.sampler.verify(logits, batch, drafts, draft_probs=device_q))
    for _ in range(16):
        values, guesses = repetitive_logits(twins, 4), rng.integers(-1, 4, (ROWS, 3))
        logits[...], drafts[...] = kit.array(values), kit.array(guesses)
        replay()
        assert_same(result, twins.oracle.verify(values, twins.expected, guesses, draft_probs=host_q))
    assert histories(twins.sequences) == histories(twins.expected)


def test_capturing_a_plain_list_is_refused(kit, twins):
    twins.step(place=kit.array)
    logits = kit.array(twins.fresh_logits())
    logits[...] = 1

    def attempt():
        logits[...] = 0  # an empty graph draws a warning
        with refused("sequences"):
            twins.sampler.step(logits, twins.sequences)

    kit.capture(attempt)
    twins.check()


def test_two_streams_give_each_sequence_the_tokens_that_it_gets_alone(kit, twins):
    """Both streams use the same scratch memory, and every third step all the sequences."""
    streams, halves = [kit.stream(), kit.stream()], [slice(0, ROWS // 2), slice(ROWS // 2, ROWS)]
    values = [repetitive_logits(twins) for _ in range(24)]
    sources, targets = ([kit.array(each * scale) for each in values] for scale in (1, 0))
    kit.synchronize()
    results = []
    for step in range(24):
        rows = halves[step % 2] if step % 3 else slice(None)
        with streams[step % 2]:
            kit.sleep(3 * (step % 2))
            targets[step][...] = sources[step]  # the logits exist only in this stream's order
            results.append((rows, twins.sampler.step(targets[step][rows], twins.sequences[rows])))
    for (rows, result), logits in zip(results, values, strict=True):
        assert result.tolist() == twins.oracle.step(logits[rows], twins.expected[rows]).tolist()
    twins.check()


def test_a_mask_of_another_library_may_be_refilled_at_once():
    require("cuda")
    torch, cupy = TorchKit(), CuPyKit()
    with Twins(CUDA, VOCAB) as twins, torch.stream(), cupy.stream():
        values, allowed = twins.fresh_logits(), np.arange(VOCAB) % 2 == 0
        logits, mask = torch.array(values), cupy.array(allowed)
        for _ in range(2):  # the first turn compiles
            mask[...] = cupy.array(allowed)
            torch.sleep(20)
            result = twins.sampler.step(logits, twins.sequences, mask=mask)
            mask[...] = False
            assert_same(result, twins.oracle.step(values, twins.expected, mask=allowed))


def test_threads_on_their_own_default_streams_take_turns():
    require("cuda")
    kit = CuPyKit()
    with Twins(CUDA, VOCAB) as twins:
        twins.step(place=kit.array)
        values = [twins.fresh_logits() for _ in range(2)]
        logits = [kit.array(each) for each in values]
        kit.sleep(0)
        kit.synchronize()

        def step(turn):
            with kit.cupy.cuda.Stream.ptds:
                kit.sleep(20 * (1 - turn))
                return twins.sampler.step(logits[turn], twins.sequences)

        with ThreadPoolExecutor(1) as other:
            results = [other.submit(step, 0).result(), step(1)]
            for result, each in zip(results, values, strict=True):
                assert result.tolist() == twins.oracle.step(each, twins.expected).tolist()


def test_numpy_logits_follow_device_logits_in_order(kit, twins):
    twins.step(place=kit.array)
    for _ in range(4):
        values = repetitive_logits(twins)
        with kit.stream():
            logits = kit.array(values)
            kit.sleep(5)
            twins.sampler.step(logits, twins.sequences)
        twins.oracle.step(values, twins.expected)
        assert type(twins.step().tokens) is np.ndarray


def test_int64_tokens_are_not_cut_to_their_low_word(kit):
    logits = np.zeros((2, 2, VOCAB), np.float32)
    logits[..., 7] = 50
    with gs.Sampler(VOCAB, **CUDA) as sampler:
        pair = add_all(sampler, [CHAT] * 2)
        drafts = kit.array(np.array([[2**32 + 7], [7]]))
        assert sampler.verify(kit.array(logits), pair, drafts).tolist() == [[7], [7, 7]]
        sampler.accept(pair, kit.array(np.array([2**32 + 5, 5])))
        assert histories(pair) == [[7], [7, 7, 5]]
        sampler.rewind(pair, kit.array(np.array([0, 2**32 + 1])))
        assert histories(pair) == [[7], []]


WITHOUT_A_WAIT = {
    "step": lambda s, q, on: s.step(on["logits"], q),
    "masked step": lambda s, q, on: s.step(on["logits"], q, mask=on["mask"], return_probs=True),
    "reordered step": lambda s, q, on: [s.step(on["logits"], q[turn:] + q[:turn]) for turn in range(3)],
    "60 steps": lambda s, q, on: [s.step(on["logits"], q) for _ in range(60)],
    "accept and rewind": lambda s, q, on: (s.accept(q, on["ones"]), s.rewind(q, on["ones"])),
    "verify": lambda s, q, on: s.verify(on["drafted"], q, on["drafts"]),
    "stateless": lambda s, q, on: gs.sample(on["logits"], MIXED),
}


@pytest.mark.alone
@pytest.mark.parametrize("name", WITHOUT_A_WAIT)
def test_a_call_returns_before_the_work_ahead_of_it_ends(kit, name):
    inputs = {
        "logits": random_logits(0, ROWS, VOCAB),
        "mask": np.ones(VOCAB, bool),
        "ones": np.ones(ROWS, np.int32),
        "drafted": random_logits(0, ROWS, 3, VOCAB),
        "drafts": np.ones((ROWS, 2), np.int64),
    }
    inputs = {key: kit.array(values) for key, values in inputs.items()}
    with gs.Sampler(VOCAB, **CUDA) as sampler:
        sequences = add_all(sampler)
        kit.sleep(0)
        WITHOUT_A_WAIT[name](sampler, sequences, inputs)
        kit.synchronize()
        kit.sleep(150)
        started = time.perf_counter()
        WITHOUT_A_WAIT[name](sampler, sequences, inputs)
        elapsed, busy = time.perf_counter() - started, kit.busy()
        print(f"{name} returned after {elapsed * 1e3:.2f} ms, behind about 150 ms of work")
        assert busy
        assert elapsed < 0.075


@pytest.mark.alone
def test_a_result_waits_for_itself_only(kit):
    values = random_logits(0, VOCAB)
    expected = gs.sample(np.tile(values, (3, 1)), CHAT, position=range(3), **CPU).tolist()
    with gs.Sampler(VOCAB, **CUDA) as sampler:
        logits, sequences = kit.array(values), [sampler.add(CHAT)]
        kit.sleep(0)
        sampler.step(logits, sequences).tolist()
        early = sampler.step(logits, sequences)
        kit.sleep(150)
        late = sampler.step(logits, sequences)
        assert early.tolist() == expected[1:2]
        assert late.tokens.shape == (1,)
        assert (early.ready(), late.ready(), kit.busy()) == (True, False, True)
        assert late.tolist() == expected[2:]
        assert late.ready()


@pytest.mark.parametrize("plan", ["select", "sort"])
def test_rules_that_steer_run_in_a_graph(kit, plan):
    rows = len(STEERING)
    with Twins(CUDA | {"plan": plan}, VOCAB, STEERING) as twins:
        batch = twins.sampler.batch(rows, like=STEERING, max_history=256)
        batch.assign(twins.sequences)
        logits, drafts = kit.array(twins.fresh_logits(4)), kit.array(np.zeros((rows, 3), np.int64))
        stepped, step = kit.capture(lambda: twins.sampler.step(logits[:, 0], batch))
        verified, verify = kit.capture(lambda: twins.sampler.verify(logits, batch, drafts))
        for _ in range(16):
            values = repetitive_logits(twins, 4)
            guesses = values[:, :-1].argmax(axis=2)
            logits[...], drafts[...] = kit.array(values), kit.array(guesses)
            step()
            assert_same(stepped, twins.oracle.step(values[:, 0], twins.expected))
            verify()
            assert_same(verified, twins.oracle.verify(values, twins.expected, guesses))
        assert [each.snapshot() for each in twins.sequences] == [each.snapshot() for each in twins.expected]
