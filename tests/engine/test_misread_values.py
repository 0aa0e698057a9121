"""Values that NumPy or Python would silently take for something else, and lists too long to look at."""

from collections.abc import Mapping, Sequence

import numpy as np
import pytest
from support import CHAT, CPU, random_logits, refused

import gpusample as gs
from gpusample import SamplingParams

VOCAB = 8
ROW = random_logits(0, VOCAB)
MASKED = np.ma.masked_array(ROW, ROW.max() == ROW)
LARGEST = np.array([2**64 - 1], np.uint64)


class Unreadable(Sequence):
    """Says how long it is, and fails the test if anyone looks further."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        pytest.fail("its length alone should have been enough")


class UnreadableMapping(Unreadable, Mapping):
    pass


HUGE = Unreadable(10**8)
REFUSED = [
    ("logits", lambda s, q: s.step(MASKED, q)),
    ("logits", lambda s, q: s.step([MASKED], q)),
    ("logits", lambda s, q: s.step([[True, *ROW[1:].tolist()]], q)),
    ("unconditional", lambda s, q: s.step(ROW, q, unconditional=MASKED)),
    ("mask", lambda s, q: s.step(ROW, q, mask=MASKED > 0)),
    ("tokens", lambda s, q: s.accept(q, np.ma.masked_array([1], [True]))),
    ("tokens", lambda s, q: s.accept(q, LARGEST)),
    ("tokens", lambda s, q: s.accept(q, [2**64 - 1])),
    ("tokens", lambda s, q: s.accept(q, [[1, np.True_]])),
    ("tokens", lambda s, q: s.accept(q, [HUGE])),
    ("tokens", lambda s, q: s.accept(q, HUGE)),
    ("tokens", lambda s, q: s.add(CHAT, tokens=HUGE)),
    ("prompt", lambda s, q: s.add(CHAT, [1, True])),
    ("prompt", lambda s, q: s.add(CHAT, [5] * 200 + [np.ma.masked_array(7, True)])),
    ("prompt", lambda s, q: s.add(CHAT, HUGE)),
    ("prompt", lambda s, q: s.add(CHAT, range(10**30))),
    ("counts", lambda s, q: s.rewind(q, LARGEST)),
    ("counts", lambda s, q: s.rewind(q, True)),
    ("counts", lambda s, q: s.rewind(q, HUGE)),
    ("draft_tokens", lambda s, q: s.verify(np.tile(ROW, (1, 3, 1)), q, [[1, True]])),
    ("draft_tokens", lambda s, q: s.verify(np.tile(ROW, (1, 3, 1)), q, [HUGE])),
    ("accept", lambda s, q: s.step(ROW, q, accept="no")),
    ("return_probs", lambda s, q: s.step(ROW, q, return_probs="no")),
    ("strict", lambda s, q: s.step(ROW, q, accept=False).tolist(strict="no")),
    ("sequences", lambda s, q: s.step(ROW, range(10**12))),
    ("like", lambda s, q: s.batch(1, like=HUGE, max_history=8)),
    ("position", lambda s, q: gs.sample(ROW, position=HUGE, **CPU)),
    ("backend", lambda s, q: gs.Sampler(VOCAB, backend="")),
    ("backend", lambda s, q: gs.sample(ROW, backend="")),
    ("memory_limit", lambda s, q: gs.Sampler(VOCAB, memory_limit=10**5000)),
    ("top_k", lambda s, q: SamplingParams(top_k=10**5000)),
    ("penalty_window", lambda s, q: SamplingParams(penalty_window=10**5000)),
    ("bad_words_ids", lambda s, q: SamplingParams(bad_words_ids=[[object()] * 2_000_000] * 20)),
    ("bad_words_ids", lambda s, q: SamplingParams(bad_words_ids=[[object()] * 256] * 70_000)),
    ("bad_words_ids", lambda s, q: SamplingParams(bad_words_ids=HUGE)),
    ("stop_token_ids", lambda s, q: SamplingParams(stop_token_ids=HUGE)),
    ("allowed_token_ids", lambda s, q: SamplingParams(allowed_token_ids=np.broadcast_to(1, 10**12))),
    ("logit_bias", lambda s, q: SamplingParams(logit_bias=UnreadableMapping(10**8))),
    ("logit_bias", lambda s, q: SamplingParams.from_dict({"logit_bias": UnreadableMapping(10**8)})),
]


@pytest.fixture
def opened(backend):
    with gs.Sampler(VOCAB, backend=backend) as sampler:
        sequences = [sampler.add(CHAT, tokens=[1, 2])]
        sampler.step(ROW, sequences, accept=False)
        yield sampler, sequences


@pytest.mark.parametrize(("name", "call"), REFUSED, ids=[name for name, _ in REFUSED])
def test_is_refused_by_name_and_changes_nothing(opened, name, call):
    with refused(name):
        call(*opened)
    assert opened[1][0].tokens == [1, 2]


def test_refusals_say_what_to_do_and_what_was_given(opened):
    sampler, sequences = opened
    with pytest.raises(gs.ParameterError, match="mask="):
        sampler.step(MASKED, sequences)
    with pytest.raises(gs.ParameterError, match=str(2**64 - 1)):
        sampler.accept(sequences, LARGEST)
    with pytest.raises(gs.ParameterError, match="at most 16777216 tokens"):
        SamplingParams(bad_words_ids=[[1] * 256] * 70_000)


@pytest.mark.parametrize("count", [1, np.int64(1), np.uint8(1), np.array(1)], ids=repr)
def test_one_count_of_any_integer_type_rewinds_every_row(opened, count):
    sampler, sequences = opened
    sequences.append(sequences[0].fork())
    sampler.rewind(sequences, count)
    assert [each.tokens for each in sequences] == [[1], [1]]


@pytest.mark.parametrize(
    ("value", "added"), [(0, 0), (None, 0), (np.False_, 0), (1, 1), (np.True_, 1)], ids=repr
)
def test_a_switch_takes_what_reads_as_true_or_false(opened, value, added):
    sampler, sequences = opened
    sampler.step(ROW, sequences, accept=value)
    assert sequences[0].position == 2 + added


def test_the_largest_integer_survives_a_snapshot():
    with gs.Sampler(VOCAB, **CPU) as sampler:
        params = SamplingParams(top_k=2**1024 - 1)
        assert sampler.restore(sampler.add(params).snapshot()).params == params


def test_tensors_that_hold_no_readable_values_are_refused(opened):
    torch, (sampler, sequences) = pytest.importorskip("torch"), opened
    for logits in (torch.zeros(VOCAB, device="meta"), [torch.zeros(VOCAB, requires_grad=True)]):
        with refused("logits"):
            sampler.step(logits, sequences)
    with refused("prompt"):
        sampler.add(CHAT, torch.zeros(2, dtype=torch.int64, device="meta"))
    with refused("stop_token_ids"):
        SamplingParams(stop_token_ids=torch.zeros(2, dtype=torch.int64, device="meta"))


@pytest.mark.parametrize("member", [True, np.False_, 1.5, 2**63, -1, "7", None, [7]], ids=repr)
def test_a_long_prompt_is_checked_like_a_short_one(member):
    with gs.Sampler(40, backend="cpu") as sampler:
        for length in (3, 3000):
            with refused("prompt"):
                sampler.add(gs.SamplingParams(), [5] * length + [member, 0])
        ids = [0, 1, np.int16(7), 2**31 - 1] * 100
        assert sampler.add(gs.SamplingParams(), tokens=ids).tokens == ids
