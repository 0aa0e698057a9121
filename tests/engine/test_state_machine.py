"""Any order of calls agrees with a model that keeps nothing but lists."""

import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test
from support import (
    CPU,
    MIXED,
    REMEMBERING,
    Twins,
    assert_same,
    histories,
    long_options,
    long_targets,
    random_logits,
    refused,
)

import gpusample as gs

VOCAB = 9
PARAMS = st.sampled_from(
    [
        *MIXED[:5],
        REMEMBERING.replace(seed=None),
        REMEMBERING.replace(penalty_window=None, penalize_prompt="all", repetition_compounds=True),
        REMEMBERING.replace(penalty_window=3, penalize_prompt="none", logit_bias={2: 1}),
        REMEMBERING.replace(no_repeat_ngram_size=2, bad_words_ids=[[1, 2]], allowed_token_ids=range(6)),
        REMEMBERING.replace(stop_token_ids=[0, VOCAB], min_tokens=2),
    ]
)
SEEDS = st.integers(0, 2**32)
# Long runs outgrow a history's first allocation. VOCAB itself lies outside the vocabulary.
TOKENS = st.builds(list.__mul__, st.lists(st.integers(0, VOCAB), max_size=4), st.sampled_from([1, 1, 3, 150]))


@dataclasses.dataclass
class Model:
    sequence: gs.Sequence
    params: gs.SamplingParams
    seed: int
    prompt: list
    tokens: list


class Machine(RuleBasedStateMachine):
    """Each expected answer comes from a CPU sampler that has seen no other call."""

    def __init__(self, options):
        super().__init__()
        self.sampler = gs.Sampler(VOCAB, **options)
        self.models, self.closed, self.saved = [], [], []

    def some(self, data, most=None):
        indices = st.lists(st.sampled_from(range(len(self.models))), min_size=1, max_size=most, unique=True)
        models = [self.models[index] for index in data.draw(indices)]
        return models, [model.sequence for model in models]

    def one(self, data):
        return self.some(data, 1)[0][0]

    def fresh(self, models):
        oracle = gs.Sampler(VOCAB, **CPU)
        return oracle, [oracle.add(m.params.replace(seed=m.seed), m.prompt, tokens=m.tokens) for m in models]

    @initialize()
    def start(self):
        self.add(REMEMBERING, [1, 2, 1], [])

    @rule(params=PARAMS, prompt=TOKENS, tokens=TOKENS)
    def add(self, params, prompt, tokens):
        sequence = self.sampler.add(params, prompt, tokens=tokens)
        seed = sequence.seed if params.seed is None else params.seed
        self.models.append(Model(sequence, params, seed, prompt, tokens))

    def advance(self, models, call):
        oracle, expected = self.fresh(models)
        assert_same(call(self.sampler, [model.sequence for model in models]), call(oracle, expected))
        for model, tokens in zip(models, histories(expected), strict=True):
            model.tokens = tokens

    @rule(data=st.data(), seed=SEEDS, accept=st.booleans())
    def step(self, data, seed, accept):
        models, _ = self.some(data)
        logits = random_logits(seed, len(models), VOCAB)
        self.advance(models, lambda sampler, rows: sampler.step(logits, rows, accept=accept))

    @rule(seed=SEEDS)
    def step_all(self, seed):
        logits = random_logits(seed, len(self.models), VOCAB)
        self.advance(self.models, lambda sampler, rows: sampler.step(logits, rows, return_probs=True))

    @rule(data=st.data(), seed=SEEDS)
    def step_in_a_batch(self, data, seed):
        models, sequences = self.some(data)
        logits, like = random_logits(seed, len(models), VOCAB), [model.params for model in models]
        room = max(len(model.prompt + model.tokens) for model in models) + 1
        with self.sampler.batch(len(models), like=like, max_history=room) as batch:
            batch.assign(sequences)
            self.advance(
                models, lambda sampler, rows: sampler.step(logits, batch if rows == sequences else rows)
            )

    @rule(data=st.data(), seed=SEEDS, length=st.integers(1, 4), with_probs=st.booleans())
    def verify(self, data, seed, length, with_probs):
        models, _ = self.some(data)
        logits = 2 * random_logits(seed, len(models), length + 1, VOCAB)
        drafts = logits[:, :-1].argmax(axis=2)
        q = np.eye(VOCAB)[drafts] if with_probs else None
        self.advance(models, lambda sampler, rows: sampler.verify(logits, rows, drafts, draft_probs=q))

    @rule(data=st.data())
    def accept(self, data):
        models, sequences = self.some(data)
        added = [data.draw(TOKENS) for _ in models]
        width = max(map(len, added))
        self.sampler.accept(sequences, [[-1] * (width + 1 - len(row)) + row for row in added])
        for model, row in zip(models, added, strict=True):
            model.tokens = model.tokens + row

    @rule(data=st.data())
    def rewind(self, data):
        models, sequences = self.some(data)
        counts = [data.draw(st.integers(0, len(model.tokens))) for model in models]
        self.sampler.rewind(sequences, counts)
        for model, count in zip(models, counts, strict=True):
            model.tokens = model.tokens[: len(model.tokens) - count]

    @rule(data=st.data(), seed=SEEDS)
    def fork(self, data, seed):
        model = self.one(data)
        self.models.append(dataclasses.replace(model, sequence=model.sequence.fork(seed), seed=seed))

    @rule(data=st.data(), params=PARAMS)
    def update(self, data, params):
        model = self.one(data)
        model.sequence.update(params)
        model.params, model.seed = params, model.seed if params.seed is None else params.seed

    @rule(how=st.sampled_from(["suspend", "trim"]))
    def give_memory_back(self, how):
        getattr(self.sampler, how)()

    @rule(data=st.data())
    def restore(self, data):
        model = self.one(data)
        self.saved.append((model.sequence.snapshot(), dataclasses.replace(model)))
        snapshot, then = data.draw(st.sampled_from(self.saved))
        self.models.append(dataclasses.replace(then, sequence=self.sampler.restore(snapshot)))

    @rule(data=st.data())
    def close(self, data):
        model = self.one(data)
        self.models.remove(model)
        model.sequence.close()
        self.closed.append(model.sequence)
        if not self.models:
            self.start()

    @rule(data=st.data())
    def refuse(self, data):
        strangers = [*self.closed, gs.Sampler(VOCAB, **CPU).add(REMEMBERING)]
        with refused("sequences"):
            self.sampler.accept([self.one(data).sequence, data.draw(st.sampled_from(strangers))], [1, 1])

    # Not an invariant: reading after every call would hide what goes wrong between reads.
    @rule()
    def read(self):
        for model in self.models:
            sequence = model.sequence
            assert (sequence.tokens, sequence.position, sequence.seed) == (
                model.tokens,
                len(model.tokens),
                model.seed,
            )

    def teardown(self):
        with self.sampler:
            if self.models:
                self.step_all(0)
                self.read()


def run_machine(options, examples):
    run_state_machine_as_test(
        lambda: Machine(options),
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            deadline=None,
            database=None,
            derandomize=True,
            # Shrinking takes minutes on a software driver.
            phases=["generate"],
            suppress_health_check=list(HealthCheck),
        ),
    )


def test_any_order_of_calls_agrees_with_the_model(target):
    run_machine(target, 15)


@pytest.mark.parametrize("long_target", long_targets(["select"]))
def test_many_more_orders_of_calls(long_target):
    run_machine(long_options(long_target), 80)


def test_a_reused_slot_keeps_nothing(target):
    heavy = REMEMBERING.replace(
        penalty_window=None,
        logit_bias={1: 5},
        allowed_token_ids=range(20),
        bad_words_ids=[[2]],
        stop_token_ids=[3],
    )
    with Twins(target, 40) as twins:
        for params in (
            REMEMBERING,
            heavy.replace(logit_bias={7: 1}, allowed_token_ids=range(5, 40)),
            MIXED[2],
        ):
            previous = [twins.sampler.add(heavy, range(40)) for _ in range(3)]
            twins.sampler.step(random_logits(0, 3, 40), previous)
            twins.sampler.accept(previous, [3] * 3)
            for sequence in previous + twins.sequences:
                sequence.close()
            twins.sequences, twins.expected = (
                [sampler.add(params) for _ in range(6)] for sampler in (twins.sampler, twins.oracle)
            )
            twins.step(return_probs=True)
            twins.check()
