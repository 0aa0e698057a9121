"""The stateless and stateful calls: what they answer, and what they refuse."""

import gc
import json

import numpy as np
import pytest
from support import (
    CHAT,
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    add_all,
    assert_same,
    bits_of,
    histories,
    random_logits,
    refused,
)

import gpusample as gs
from gpusample import SamplingParams, Status

VOCAB = 40
ROWS = random_logits(0, 2, VOCAB)
DRAFTED = random_logits(0, 2, 3, VOCAB)
DRAFTS = [[1, 2], [3, 4]]


def favouring(*tokens):
    logits = np.zeros((len(tokens), VOCAB), np.float32)
    logits[range(len(tokens)), tokens] = 50
    return logits


# Each call takes a sampler and its two sequences, which have accepted two tokens each.
STATEFUL_REFUSALS = {
    "logits": [
        lambda s, q: s.step(ROWS[:1], q),
        lambda s, q: s.step(ROWS[0], q),
        lambda s, q: s.step(ROWS[:, :-1], q),
        lambda s, q: s.step(DRAFTED, q),
        lambda s, q: s.step(None, q),
        lambda s, q: s.step("logits", q),
        lambda s, q: s.step([[1.0, 2.0], [3.0]], q),
        lambda s, q: s.step(ROWS.astype(complex), q),
        lambda s, q: s.probs(ROWS[:1], q),
        lambda s, q: s.verify(ROWS, q, DRAFTS),
        lambda s, q: s.verify(DRAFTED[:, :2], q, DRAFTS),
        lambda s, q: s.verify(DRAFTED[:, :, :-1], q, DRAFTS),
    ],
    "sequences": [
        lambda s, q: s.step(ROWS, [q[0], q[0]]),
        lambda s, q: s.step(ROWS, [q[0], None]),
        lambda s, q: s.step(ROWS, [q[0], 1]),
        lambda s, q: s.step(ROWS, ROWS),
        lambda s, q: s.step(ROWS[0], q[0]),
        lambda s, q: s.step(ROWS, [q[0], gs.Sampler(VOCAB, **CPU).add(CHAT)]),
        lambda s, q: s.accept([q[1], q[1]], [1, 2]),
        lambda s, q: s.rewind([q[1], q[1]], [1, 1]),
        lambda s, q: s.verify(DRAFTED, [q[1], q[1]], DRAFTS),
    ],
    "mask": [
        lambda s, q: s.step(ROWS, q, mask=np.ones(VOCAB - 1, bool)),
        lambda s, q: s.step(ROWS, q, mask=np.ones((2, 1), np.int32)),
        lambda s, q: s.step(ROWS, q, mask=np.ones((3, VOCAB), bool)),
        lambda s, q: s.step(ROWS, q, mask=ROWS),
        lambda s, q: s.step(ROWS, q, mask=True),
        lambda s, q: s.verify(DRAFTED, q, DRAFTS, mask=np.ones((2, 2, VOCAB), bool)),
    ],
    "unconditional": [
        lambda s, q: s.step(ROWS, q, unconditional=ROWS[:, :-1]),
        lambda s, q: s.step(ROWS, q, unconditional=DRAFTED[0]),
        lambda s, q: s.verify(DRAFTED, q, DRAFTS, unconditional=DRAFTED[:, :2]),
    ],
    "guidance_scale": [
        lambda s, q: s.step(ROWS, [q[0], s.add(CHAT.replace(guidance_scale=2))]),
        lambda s, q: s.verify(DRAFTED, [q[0], s.add(CHAT.replace(guidance_scale=2))], DRAFTS),
    ],
    "tokens": [
        lambda s, q: s.accept(q, [1]),
        lambda s, q: s.accept(q, [1, -2]),
        lambda s, q: s.accept(q, [1, 2**31]),
        lambda s, q: s.accept(q, [1, 2.5]),
        lambda s, q: s.accept(q, [[[1]], [[2]]]),
        lambda s, q: s.add(CHAT, tokens=[-1]),
    ],
    "counts": [
        lambda s, q: s.rewind(q, [1, 3]),
        lambda s, q: s.rewind(q, [1, -1]),
        lambda s, q: s.rewind(q, [1]),
        lambda s, q: s.rewind(q, [1, 0.5]),
    ],
    "draft_tokens": [
        lambda s, q: s.verify(DRAFTED, q, [1, 2]),
        lambda s, q: s.verify(DRAFTED, q, DRAFTS[:1]),
        lambda s, q: s.verify(DRAFTED, q, [[1.5, 2], [3, 4]]),
    ],
    "draft_probs": [
        lambda s, q: s.verify(DRAFTED, q, DRAFTS, draft_probs=DRAFTED),
        lambda s, q: s.verify(DRAFTED, q, DRAFTS, draft_probs=DRAFTED[:, :2, :-1]),
    ],
    "params": [lambda s, q: s.add({"top_k": 5}), lambda s, q: q[0].update(None)],
    "prompt": [
        lambda s, q: s.add(CHAT, "text"),
        lambda s, q: s.add(CHAT, [1, -1]),
        lambda s, q: s.add(CHAT, [2**31]),
        lambda s, q: s.add(CHAT, [2**70]),
        lambda s, q: s.add(CHAT, [[1, 2], [3, 4]]),
    ],
    "logit_bias": [
        lambda s, q: s.add(CHAT.replace(logit_bias={VOCAB: 1})),
        lambda s, q: q[0].update(CHAT.replace(logit_bias={VOCAB: 1})),
    ],
    "seed": [lambda s, q: q[0].fork(seed=2**64), lambda s, q: q[0].fork(seed="7")],
    "memory_limit": [lambda s, q: setattr(s, "memory_limit", -1)],
    "rows": [lambda s, q: s.batch(-1, like=CHAT, max_history=8)],
    "like": [lambda s, q: s.batch(2, like=[CHAT, None], max_history=8)],
    "max_history": [lambda s, q: s.batch(2, like=CHAT, max_history=-1)],
}
STATELESS_REFUSALS = {
    "logits": [{"logits": 1.0}, {"logits": []}, {"logits": DRAFTED}, {"vocab_size": VOCAB + 1}],
    "params": [{"params": [CHAT]}, {"params": [CHAT, None]}, {"params": {"top_k": 5}}],
    "position": [{"position": -1}, {"position": 2**32}, {"position": [1, 2, 3]}, {"position": 0.5}],
    "vocab_size": [{"vocab_size": 0}, {"vocab_size": 2.5}],
    "vocab_start": [{"vocab_start": -1}, {"vocab_start": 2**31 - VOCAB + 1}],
    "logit_bias": [{"params": CHAT.replace(logit_bias={3: 1}), "vocab_start": 4}],
    "guidance_scale": [{"params": CHAT.replace(guidance_scale=1.5)}],
    "mask": [{"mask": np.ones(VOCAB - 1, bool)}],
    "plan": [{"plan": "fastest"}],
    "backend": [{"backend": "metal"}, {"backend": "cpu:x"}, {"backend": 0}],
}


@pytest.mark.parametrize("name", STATEFUL_REFUSALS)
def test_a_bad_call_is_refused_by_name_and_loses_nothing(backend, name):
    with Twins({"backend": backend}, VOCAB, [REMEMBERING, CHAT]) as twins:
        twins.accept([[5, 6], [7, 8]])
        for call in STATEFUL_REFUSALS[name]:
            with refused(name):
                call(twins.sampler, twins.sequences)
            twins.check()
            twins.rewind([1, 1])


@pytest.mark.parametrize("name", STATELESS_REFUSALS)
def test_a_bad_stateless_call_is_refused_by_name(backend, name):
    for function in (gs.sample, gs.probs, gs.filter_logits):
        for arguments in STATELESS_REFUSALS[name]:
            with refused(name):
                function(**{"logits": ROWS, "backend": backend} | arguments)


def test_a_closed_sequence_or_sampler_is_refused(backend):
    with gs.Sampler(VOCAB, backend=backend) as sampler:
        kept = sampler.add(CHAT)
        with sampler.add(CHAT) as closed:
            pair = [kept, closed]
            first = sampler.step(ROWS, pair).tolist()[0]
        closed.close()
        for call, arguments in [
            (sampler.step, (ROWS, pair)),
            (sampler.accept, (pair, [1, 1])),
            (sampler.rewind, (pair, [1, 1])),
            (sampler.verify, (DRAFTED, pair, DRAFTS)),
            (closed.update, (CHAT,)),
            (closed.fork, ()),
            (closed.snapshot, ()),
            (getattr, (closed, "tokens")),
        ]:
            with pytest.raises(gs.ParameterError, match="closed"):
                call(*arguments)
        assert kept.tokens == [first]
    for call in (lambda: sampler.add(CHAT), lambda: sampler.step(ROWS[0], [kept]), lambda: kept.tokens):
        with pytest.raises(gs.GpuSampleError, match="closed"):
            call()
    kept.close()
    sampler.close()


def test_a_step_is_the_stateless_draw_at_the_sequences_position(target):
    logits = np.tile(ROWS[0], (20, 1))
    with gs.Sampler(VOCAB, **target) as sampler:
        sampler.warm_up()
        sequence = sampler.add(CHAT, prompt=[1, 2, 3])
        tokens = [sampler.step(row, [sequence]).tolist()[0] for row in logits]
        assert (sequence.tokens, sequence.position, sequence.seed) == (tokens, 20, 7)
    assert gs.sample(logits, CHAT, position=range(20), **target).tolist() == tokens
    assert gs.sample(logits, CHAT, position=5, **target).tolist() == [tokens[5]] * 20
    assert len(set(tokens)) > 1


def test_any_subset_in_any_order_gets_the_tokens_that_it_gets_alone(target):
    rng = np.random.default_rng(1)
    with Twins(target, VOCAB) as twins:
        members = []  # changed in place, as a scheduler would
        for step in range(12):
            chosen = rng.permutation(len(MIXED))[: rng.integers(1, len(MIXED) + 1)]
            members[:] = [twins.sequences[index] for index in chosen]
            logits = random_logits(step, len(chosen), VOCAB)
            rows = zip(logits, chosen, strict=True)
            alone = [twins.oracle.step(row, [twins.expected[index]]).tolist()[0] for row, index in rows]
            assert twins.sampler.step(logits, members).tolist() == alone
        twins.check()


def test_looking_changes_nothing(target):
    with Twins(target, VOCAB) as twins:
        logits = twins.fresh_logits()
        peeked = twins.step(logits, accept=False, return_probs=True)
        np.testing.assert_array_equal(twins.sampler.probs(logits, twins.sequences), peeked.probs)
        assert histories(twins.sequences) == [[]] * len(MIXED)
        assert_same(peeked, twins.step(logits))


def test_accepted_tokens_are_like_drawn_ones_and_rewound_ones_were_never_there(target):
    with gs.Sampler(VOCAB, **target) as sampler:
        drawn, accepted, rewound = add_all(sampler, [REMEMBERING] * 3)
        tokens = [sampler.step(row, [drawn]).tolist()[0] for row in random_logits(2, 15, VOCAB)]
        sampler.accept([accepted], [[-1, *tokens[:7], -1, *tokens[7:]]])
        sampler.accept([rewound], [tokens + [3, 4] * 20])
        sampler.rewind([rewound, drawn], [40, 0])
        resumed = sampler.add(REMEMBERING, (0, 1, 0, 1, 0), tokens=tokens)
        everyone = [drawn, accepted, rewound, resumed, drawn.fork(seed=drawn.seed)]
        assert histories(everyone) == [tokens] * 5
        result = sampler.step(np.tile(ROWS[0], (5, 1)), everyone, return_probs=True)
        for field in [*bits_of(result).values(), result.probs.tolist()]:
            assert field == [field[0]] * 5


def test_seeds_that_the_library_picks_differ_and_reproduce(target):
    flat = np.zeros((8, 5000), np.float32)
    assert len(set(gs.sample(flat, **target).tolist())) > 4
    with gs.Sampler(5000, **target) as sampler:
        parent = sampler.add(CHAT.replace(top_k=0))
        sequences = [parent, parent.fork(), parent.fork(), *add_all(sampler, [SamplingParams()] * 5)]
        assert len({sequence.seed for sequence in sequences}) == 8
        again = [sequence.params.replace(seed=sequence.seed) for sequence in sequences]
        assert sampler.step(flat, sequences).tolist() == gs.sample(flat, again, **CPU).tolist()


def test_update_keeps_the_history_and_the_seed_unless_it_names_one(target):
    with Twins(target, VOCAB, [CHAT]) as twins:
        (sequence,) = twins.sequences
        for params, seed in [
            (REMEMBERING.replace(seed=None), 7),
            (MIXED[7], 6),
            (REMEMBERING, 11),
            (CHAT, 7),
        ]:
            for _ in range(4):
                twins.step(ROWS[:1])
            sequence.update(params)
            assert (sequence.params, sequence.seed) == (params, seed)
            history = twins.expected[0].tokens
            twins.expected = [twins.oracle.add(params.replace(seed=seed), (0, 1, 0, 1, 0), tokens=history)]
            twins.check()


def test_a_stopped_sequence_repeats_its_token_until_it_is_moved_on(target):
    with gs.Sampler(VOCAB, **target) as sampler:
        # A stop token at the end of the prompt stops nothing.
        pair = add_all(sampler, [CHAT.replace(stop_token_ids=[9, 1000])] * 2, prompt=[9])

        def step(*favourites):
            result = sampler.step(favouring(*favourites), pair)
            return result.tolist(), result.status.tolist()

        assert step(9, 1) == ([9, 1], [Status.STOP, Status.OK])
        assert step(2, 2) == ([9, 2], [Status.STOP, Status.OK])
        assert histories(pair) == [[9], [1, 2]]
        sampler.accept(pair, [3, 1000])
        assert step(4, 4) == ([4, 1000], [Status.OK, Status.STOP])
        sampler.rewind(pair, [2, 1])
        assert step(5, 5) == ([9, 5], [Status.STOP, Status.OK])
        pair[0].update(CHAT)
        assert step(6, 6) == ([6, 6], [Status.OK, Status.OK])
        assert histories(pair) == [[9, 6], [1, 2, 5, 6]]


def test_a_row_without_a_token_is_flagged_and_harms_no_other(target):
    logits = favouring(1, 2, 3, 4)
    logits[1], logits[2, 0], logits[3] = -np.inf, np.nan, np.nan
    with gs.Sampler(VOCAB, **target) as sampler:
        sequences = add_all(sampler, [CHAT] * 4)
        result = sampler.step(logits, sequences, return_probs=True)
        assert result.status.tolist() == [Status.OK, Status.EMPTY, Status.NAN, Status.EMPTY | Status.NAN]
        with pytest.raises(gs.NoTokenError) as caught:
            result.tolist()
        assert caught.value.rows == [1, 3]
        assert caught.value.tokens == result.tolist(strict=False) == [1, -1, 3, -1]
        assert result.probs.sum(axis=1).tolist() == [1, 0, 1, 0]
        assert histories(sequences) == [[1], [], [3], []]
        assert sampler.step(favouring(5, 5, 5, 5), sequences).status.tolist() == [Status.OK] * 4


def test_optional_fields_are_none_or_padded(target):
    bare = gs.sample(ROWS, CHAT, **target)
    assert (bare.tokens.dtype, bare.tokens.shape, bare.ready()) == (np.int32, (2,), True)
    assert [bare.logprobs, bare.ranks, bare.top_ids, bare.top_logprobs, bare.probs] == [None] * 5
    assert json.loads(json.dumps(bare.tolist())) == bare.tokens.tolist()

    result = gs.sample(DRAFTED[0], [CHAT.replace(logprobs=n) for n in (3, 1, None)], **target)
    best = np.argsort(-DRAFTED[0]).tolist()
    assert result.top_ids.tolist() == [best[0][:3], [best[1][0], -1, -1], [-1] * 3]
    np.testing.assert_array_equal(np.isneginf(result.top_logprobs), result.top_ids == -1)
    assert np.isneginf(result.logprobs).tolist() == [False, False, True]
    assert result.ranks.tolist() == [best[row].index(result.tokens[row]) + 1 for row in (0, 1)] + [-1]


def test_results_outlive_later_calls_and_their_sampler(target):
    with Twins(target, VOCAB, MIXED[:2]) as twins:
        unread = []
        for step in range(150):
            logits, options = twins.fresh_logits(), {"return_probs": step % 50 == 0}
            result = twins.sampler.step(logits, twins.sequences, **options)
            unread.append((result, twins.oracle.step(logits, twins.expected, **options)))
        twins.sampler.suspend()
    gc.collect()
    for result, expected in unread:
        assert_same(result, expected)


@pytest.mark.parametrize("start", [1001, 2**31 - VOCAB])
def test_ids_are_offset_by_vocab_start(target, start):
    params = SamplingParams(
        temperature=0,
        presence_penalty=9,
        logit_bias={start + 4: 1},
        bad_words_ids=[[2, start + 5]],
        logprobs=2,
    )
    logits = np.zeros(VOCAB, np.float32)
    logits[[2, 3, 5]] = 3, 4, 2
    with gs.Sampler(VOCAB, vocab_start=start, **target) as sampler:
        # Token 2 lies outside the window, so column 2 is not penalised.
        sequence = sampler.add(params, tokens=[start + 3, 2])
        result = sampler.step(logits, [sequence])
        assert (result.tolist(), result.top_ids.tolist()) == ([start + 2], [[start + 3, start + 2]])
        sampler.accept([sequence], [2])
        assert sampler.step(logits, [sequence]).tolist() == [start + 4]
        assert sequence.tokens == [start + 3, 2, start + 2, 2, start + 4]


def test_the_errors_and_flags_are_the_documented_ones():
    assert {flag.name for flag in Status} == {"EMPTY", "NAN", "STOP", "FULL", "LOOP"}
    assert Status.OK == 0
    assert issubclass(gs.ParameterError, ValueError)
    errors = (
        gs.ParameterError,
        gs.BackendUnavailableError,
        gs.NoTokenError,
        gs.DeviceError,
        gs.MemoryLimitError,
    )
    assert all(issubclass(error, gs.GpuSampleError) for error in errors)
