"""The rules on the history and those with a running value, in each of the loops."""

import copy

import pytest

import gpusample as gs

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tiny_models import (  # noqa: E402
    EOS,
    PAD,
    PARAMS,
    PROMPTS,
    WITH_LOGITS,
    assert_scores_give_the_distribution,
    padded,
    tiny_model,
    tiny_seq2seq,
)

from gpusample.integrations.transformers import eager_loop, generate, patch  # noqa: E402

LOOPS = {"eager": {}, "lookup": {"prompt_lookup_num_tokens": 4}}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.mark.parametrize("loop", LOOPS)
def test_a_row_ends_where_it_loops(model, loop):
    params = gs.SamplingParams(
        forced_ids={at: 20 + at % 2 for at in range(30)}, loop_max_period=2, loop_count=5
    )
    output = generate(model, params, **padded(PROMPTS[:1]), max_new_tokens=30, **LOOPS[loop])
    assert output[0, 5:].tolist() == [20, 21] * 5


def test_the_other_rows_go_on(model):
    looping = gs.SamplingParams(allowed_token_ids=[20], loop_max_period=1)
    output = generate(
        model, [looping, looping.replace(loop_max_period=0)], **padded(PROMPTS), max_new_tokens=5
    )
    assert output[:, 5:].tolist() == [[20, 20, 20, PAD, PAD], [20] * 5]


@pytest.mark.parametrize("loop", LOOPS)
def test_id_logprobs_are_returned(model, loop):
    params = PARAMS.replace(logprob_token_ids=[30, 4], allowed_token_ids=[5, 6])
    output = generate(model, params, **padded(PROMPTS[:1]), **WITH_LOGITS, **LOOPS[loop])
    expected = torch.stack(output.logits, dim=1).log_softmax(-1)[..., [30, 4]]
    torch.testing.assert_close(output.id_logprobs, expected, atol=1e-4, rtol=0)
    with pytest.raises(gs.ParameterError, match=r"logprob_token_ids .* return_dict_in_generate"):
        generate(model, params, **padded(PROMPTS[:1]), max_new_tokens=1)


@gs.stage
def cooling(survivors):
    return survivors.at_temperature(2 / (1 + survivors.position))


FEW = PARAMS.replace(allowed_token_ids=range(5, 12))  # so that lookup finds drafts
STEERED = {
    "mirostat": FEW.replace(mirostat_tau=1.5, mirostat_eta=0.6, forced_ids={2: 99}),
    "adaptive": FEW.replace(adaptive_target=0.2, adaptive_decay=0.5),
    "stage": FEW.replace(stages=[cooling()], order=("cooling",)),
    "forced": FEW.replace(forced_ids={0: 99, 3: 98}),
}


@pytest.mark.parametrize("rule", STEERED)
def test_the_scores_of_drafts_are_those_drawn_from(model, rule):
    arguments = padded(PROMPTS[:1]) | WITH_LOGITS | LOOPS["lookup"] | {"max_new_tokens": 24}
    output = generate(model, STEERED[rule], **arguments, output_scores=True)
    assert_scores_give_the_distribution(output, [STEERED[rule]], PROMPTS[:1])


def test_the_scores_of_a_mixed_batch_are_those_drawn_from(model):
    output = generate(model, STEERED.values(), **padded(PROMPTS * 2), **WITH_LOGITS, output_scores=True)
    assert_scores_give_the_distribution(output, STEERED.values(), PROMPTS * 2)


@pytest.mark.parametrize("rule", ["mirostat", "adaptive", "stage"])
def test_a_greedy_rows_scores_are_those_of_all_its_tokens(model, rule):
    params = STEERED[rule].replace(
        temperature=0, allowed_token_ids=None, repetition_penalty=1, forced_ids=None
    )
    output = generate(model, params, **padded(PROMPTS), **WITH_LOGITS, output_scores=True)
    torch.testing.assert_close(output.scores, output.logits)


@pytest.fixture
def jobs(monkeypatch):
    seen, run = [], eager_loop.run
    monkeypatch.setattr(eager_loop, "run", lambda job: seen.append(job) or run(job))
    return seen


# The generation config of facebook/bart-large-cnn, with this vocabulary's ids and shorter lengths.
BART = {"forced_bos_token_id": 2, "forced_eos_token_id": EOS, "min_length": 6, "no_repeat_ngram_size": 3}
MARIAN = {"bad_words_ids": [[PAD]], "forced_eos_token_id": EOS, "renormalize_logits": True}
FIRST = list(range(3, 280))


@pytest.mark.parametrize("do_sample", [False, True])
@pytest.mark.parametrize(
    ("kind", "settings", "left"),
    [
        ("bart", BART, 0),
        ("marian", MARIAN, 0),
        ("bart", {"begin_suppress_tokens": [*FIRST, 5000], "suppress_tokens": [290, 291]}, 0),
        ("bart", BART | {"max_length": 2, "min_length": 0}, 0),  # the last token is also the first
        ("bart", BART | {"begin_suppress_tokens": FIRST}, 5),  # there they are banned second
        ("bart", {"forced_eos_token_id": [EOS, 7]}, 1),
        ("bart", BART | {"sequence_bias": [[[2, 40], 30.0], [[2, 40, 41], 30.0], [[40, 41], -2.0]]}, 0),
        ("llama", {"forced_bos_token_id": 2, "begin_suppress_tokens": FIRST, "forced_eos_token_id": 7}, 0),
        ("llama", {"sequence_bias": [[[9, 20], 3.0], [[20], 1.0]], "repetition_penalty": 2.0}, 0),
    ],
)
def test_patch_takes_over_the_processors_that_it_can(jobs, kind, settings, left, do_sample):
    stock = tiny_model() if kind == "llama" else tiny_seq2seq(kind)
    stock.generation_config.update(**{"max_length": 10, "do_sample": do_sample} | settings)
    arguments = padded(PROMPTS[:1]) | {"return_dict_in_generate": True, "output_scores": True}
    ours = patch(copy.deepcopy(stock), backend="cpu").generate(**arguments)
    assert len(jobs[0].processors) == left

    with pytest.MonkeyPatch.context() as patches:  # transformers is made to draw the same tokens
        tokens = iter(ours.sequences[0, -len(ours.scores) :])
        patches.setattr(torch, "multinomial", lambda *_, **__: next(tokens).reshape(1, 1))
        expected = stock.generate(**arguments)
    assert ours.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(ours.scores, expected.scores, atol=1e-4, rtol=1e-5)


def test_a_later_ban_beats_a_forced_token_as_in_transformers(model):
    patched = patch(copy.deepcopy(model), backend="cpu")
    with pytest.raises(gs.NoTokenError):
        patched.generate(
            **padded(PROMPTS), max_new_tokens=1, forced_eos_token_id=7, begin_suppress_tokens=[7]
        )


def test_extras_lists_join_those_of_the_arguments(model, jobs):
    extra = gs.SamplingParams(
        sequence_bias=[([3, 4], 1)], logit_bias={8: 1}, begin_suppress_ids=[5], forced_ids={0: 6}
    )
    patch(copy.deepcopy(model), extra=extra, backend="cpu").generate(
        **padded(PROMPTS),
        max_new_tokens=3,
        sequence_bias=[[[2, 4], 2.0], [[8], 0.5]],
        begin_suppress_tokens=[9],
        forced_eos_token_id=7,
    )
    params = jobs[0].params[0]
    assert (params.sequence_bias, dict(params.logit_bias)) == ((((2, 4), 2), ((3, 4), 1)), {8: 1.5})
    assert (params.begin_suppress_ids, dict(params.forced_ids)) == ((9, 5), {0: 6, 2: 7})
