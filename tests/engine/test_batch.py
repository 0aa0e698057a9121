"""A `Batch` called eagerly, which every backend can do. test_cuda.py captures it."""

import numpy as np
import pytest
from support import CHAT, MIXED, REMEMBERING, Twins, add_all, assert_same, histories, random_logits, refused

import gpusample as gs
from gpusample import Status

VOCAB = 40


def test_a_batch_draws_what_a_list_draws(target):
    with Twins(target, VOCAB) as twins, twins.sampler.batch(len(MIXED), like=MIXED, max_history=64) as batch:
        sampler, oracle, expected = twins.sampler, twins.oracle, twins.expected
        twins.step()
        batch.assign(twins.sequences)
        for step in range(8):
            logits, mask = twins.fresh_logits(), twins.fresh_logits() > -1
            options = {"mask": mask if step % 2 else None, "accept": step != 3, "return_probs": step == 4}
            assert_same(sampler.step(logits, batch, **options), oracle.step(logits, expected, **options))
        for each, rows in ((sampler, batch), (oracle, expected)):
            each.accept(rows, np.full((len(MIXED), 3), 5))
            each.rewind(rows, range(len(MIXED)))
        logits, drafts = twins.fresh_logits(3), np.full((len(MIXED), 2), 7)
        logits[:, :, 7] = 7
        assert_same(sampler.verify(logits, batch, drafts), oracle.verify(logits, expected, drafts))
        twins.check()
        batch.close()
        twins.check()


def test_members_come_go_and_change_rows(target):
    rng = np.random.default_rng(0)
    with Twins(target, VOCAB) as twins, twins.sampler.batch(5, like=MIXED, max_history=64) as batch:
        assert twins.sampler.step(random_logits(0, 5, VOCAB), batch).tolist() == [-1] * 5
        members, oracles = twins.sequences + [None] * 3, twins.expected + [None] * 3
        for step in range(15):
            chosen = rng.permutation(len(members))[:5]
            batch.assign([members[index] for index in chosen])
            logits = random_logits(step, 5, VOCAB)
            expected = [
                twins.oracle.step(row, [oracles[index]]).tolist()[0] if oracles[index] else -1
                for row, index in zip(logits, chosen, strict=True)
            ]
            logits[np.equal(expected, -1)] = np.nan  # an idle row's logits are garbage
            result = twins.sampler.step(logits, batch)
            assert (result.tolist(), result.status.tolist()) == (expected, [Status.OK] * 5)
        twins.check()


def test_a_closed_member_leaves_an_idle_row_that_no_newcomer_inherits(target):
    logits = random_logits(0, 2, VOCAB)
    with gs.Sampler(VOCAB, **target) as sampler, sampler.batch(2, like=REMEMBERING, max_history=16) as batch:
        leaving, staying = add_all(sampler, [REMEMBERING] * 2)
        batch.assign([leaving, staying])
        first = sampler.step(logits, batch).tolist()[1]
        leaving.close()
        newcomer = sampler.add(REMEMBERING)
        drawn = sampler.step(logits[0], [newcomer]).tolist()
        idle, second = sampler.step(logits, batch).tolist()
        assert (idle, newcomer.tokens, staying.tokens) == (-1, drawn, [first, second])


def test_a_history_at_its_limit_is_full_until_it_is_rewound_or_leaves(target):
    logits = random_logits(0, 2, VOCAB)
    with gs.Sampler(VOCAB, **target) as sampler, sampler.batch(2, like=REMEMBERING, max_history=6) as batch:
        long, short = sampler.add(REMEMBERING, [1, 2, 3, 4]), sampler.add(REMEMBERING)
        batch.assign([long, short])
        tokens = [sampler.step(logits, batch).tolist()[0] for _ in range(2)]
        for _ in range(2):
            result = sampler.step(logits, batch)
            assert (result.tokens[0], result.status.tolist()) == (-1, [Status.FULL, Status.OK])
        with pytest.raises(gs.NoTokenError, match="full") as caught:
            result.tolist()
        assert caught.value.rows == [0]
        with refused("tokens"):
            sampler.accept(batch, [1, 1])
        assert (long.tokens, short.position) == (tokens, 4)

        sampler.rewind(batch, [1, 4])
        assert sampler.step(logits, batch).tolist()[0] == tokens[1]
        batch.assign([None, short])
        assert sampler.step(logits[0], [long]).status.tolist() == [Status.OK]
        with refused("max_history"):
            batch.assign([long, short])


def test_verify_stops_at_the_limit(target):
    logits = np.zeros((2, 5, VOCAB), np.float32)
    logits[:, :, 7] = 50
    with gs.Sampler(VOCAB, **target) as sampler, sampler.batch(2, like=CHAT, max_history=6) as batch:
        pair = [sampler.add(CHAT, [1] * 4), sampler.add(CHAT)]
        batch.assign(pair)
        result = sampler.verify(logits, batch, np.full((2, 4), 7))
        assert result.tolist() == histories(pair) == [[7] * 2, [7] * 5]
        assert result.status.tolist() == [Status.FULL, Status.OK]


BEYOND_CHAT = {
    "repetition_penalty": 1.1,
    "frequency_penalty": 0.1,
    "presence_penalty": 0.1,
    "dry_multiplier": 0.8,
    "logit_bias": {1: 2},
    "allowed_token_ids": [1, 2],
    "bad_words_ids": [[1, 2]],
    "no_repeat_ngram_size": 2,
    "guidance_scale": 2,
    "logprobs": 1,
}


def test_parameters_beyond_like_are_refused_by_name(backend):
    with Twins({"backend": backend}, VOCAB, [CHAT]) as twins:
        sampler, (member,) = twins.sampler, twins.sequences
        batch = sampler.batch(1, like=CHAT, max_history=64)
        batch.assign([member])
        for name, value in BEYOND_CHAT.items():
            params = CHAT.replace(seed=99, **{name: value})
            with refused(name):
                batch.assign([sampler.add(params)])
            with refused(name):
                member.update(params)
            assert (member.params, member.seed) == (CHAT, CHAT.seed)
            logits = twins.fresh_logits()
            assert_same(sampler.step(logits, batch), twins.oracle.step(logits, twins.expected))


def test_an_update_within_like_takes_effect_however_large_it_is(target):
    like = REMEMBERING.replace(logit_bias={1: 1}, bad_words_ids=[[1, 2]])
    larger = like.replace(
        top_k=1500,
        penalty_window=None,
        logit_bias={token: token / 500 for token in range(2000)},
        bad_words_ids=[[token] for token in range(1700, 2000)],
    )
    with Twins(target, 2000, [like] * 2) as twins, twins.sampler.batch(2, like=like, max_history=64) as batch:
        batch.assign(twins.sequences)
        for params in (larger, CHAT, MIXED[2], MIXED[4], MIXED[6], like):
            twins.sequences[0].update(params)
            twins.expected[0].update(params)
            logits = twins.fresh_logits()
            assert_same(twins.sampler.step(logits, batch), twins.oracle.step(logits, twins.expected))


def test_misuse_of_a_batch_is_refused_and_changes_nothing(backend):
    with Twins({"backend": backend}, VOCAB, [CHAT] * 2) as twins:
        sampler, (first, second), logits = twins.sampler, twins.sequences, twins.fresh_logits()
        batch = sampler.batch(2, like=CHAT, max_history=64)
        batch.assign([first, second])
        closed = sampler.add(CHAT)
        closed.close()
        for members in ([first, first], [second, first, None], [second, closed], twins.expected, [1, 2]):
            with refused("sequences"):
                batch.assign(members)
        with refused("logits"):
            sampler.step(logits[:1], batch)
        with refused("sequences"):
            twins.oracle.step(logits, batch)
        with pytest.raises(gs.ParameterError, match=r"batch\.close\(\)"):
            sampler.suspend()
        sampler.trim()
        assert_same(sampler.step(logits, batch), twins.oracle.step(logits, twins.expected))

        batch.close()
        batch.close()
        with refused("sequences"):
            sampler.step(logits, batch)
        sampler.suspend()
        assert sampler.memory().total == 0
        twins.check()
