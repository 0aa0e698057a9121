"""Mirostat 2, adaptive-p and DRY's breakers, beside llama.cpp's own samplers."""

import string

import llama_cpp
import numpy as np
import pytest
from integrations.other_samplers import applied, assert_same, chained, dry, ours, sampled, untied
from scipy.special import softmax

import gpusample as gs
from gpusample.parity import inputs

STEPS, WIDTH = 128, 40
FORCED = {5: 0, 6: 7, 90: 3}


@pytest.fixture(scope="module")
def rows(real_rows):
    """Each real row's likeliest tokens."""
    return [np.sort(untied(row))[-WIDTH:] for row in real_rows]


def follow(chain, params, rows):
    """Gives llama.cpp's scores, our probabilities and our running value, while both draw the same tokens."""
    with gs.Sampler(WIDTH, backend="cpu") as sampler:
        sequence = sampler.add(params)
        for step in range(STEPS):
            logits, forced = rows[step % len(rows)], params.forced_ids.get(step)
            # llama.cpp forces a token, as at the end of a reasoning budget, by banning the others.
            theirs = logits if forced is None else np.where(np.arange(WIDTH) == forced, logits, -np.inf)
            scores, token = applied(llama_cpp, chain, theirs)
            llama_cpp.llama_sampler_accept(chain, token)
            probs = sampler.probs(logits, [sequence])[0]
            assert probs[token] > 0
            for seed in range(10**5):  # `accept` would leave the running value as it is
                sequence.update(params.replace(seed=seed))
                if sampler.step(logits, [sequence], accept=False).tolist() == [token]:
                    break
            assert sampler.step(logits, [sequence]).tolist() == [token]
            yield scores, probs, sequence.snapshot()["running"][-1]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def keeps(mirostat, surprise):
    """llama.cpp does not tell its mu, but a copy of its sampler shows whether a surprise is within it."""
    copy, p = llama_cpp.llama_sampler_clone(mirostat), 2.0**-surprise
    scores, _ = applied(llama_cpp, copy, np.log([1 - p, p]))
    llama_cpp.llama_sampler_free(copy)
    return np.isfinite(scores[1])


@pytest.mark.parametrize(("tau", "eta", "temperature"), [(1.5, 0.2, 1.5), long(5, 0.1, 0.8), long(3, 0.5, 3)])
def test_mirostat_2(tau, eta, temperature, rows):
    params = gs.SamplingParams(temperature=temperature, mirostat_tau=tau, mirostat_eta=eta, forced_ids=FORCED)
    mirostat, values = llama_cpp.llama_sampler_init_mirostat_v2(1, tau, eta), []
    with chained(llama_cpp, [llama_cpp.llama_sampler_init_temp(temperature), mirostat]) as chain:
        for scores, probs, (mu, _) in follow(chain, params, rows):
            assert_same(probs, scores)
            assert keeps(mirostat, mu - 1e-4)
            assert not keeps(mirostat, mu + 1e-4)
            values.append(mu)
    assert np.ptp(values) > 1


@pytest.mark.parametrize(
    ("target", "decay", "min_p"), [(0.3, 0.9, 0.02), (0.6, 0.5, 0.05), long(0.05, 0.99, 0), long(1, 0, 0.01)]
)
def test_adaptive_p(target, decay, min_p, rows):
    """The running value sets the peak of each step's probabilities, so they compare it too."""
    params = gs.SamplingParams(min_p=min_p, adaptive_target=target, adaptive_decay=decay, forced_ids=FORCED)
    adaptive, means = llama_cpp.llama_sampler_init_adaptive_p(target, decay, 1), []
    with chained(llama_cpp, [llama_cpp.llama_sampler_init_min_p(min_p, 1), adaptive]) as chain:
        for scores, probs, (total, weight) in follow(chain, params, rows):
            assert_same(probs, scores)
            means.append(total / weight)
    assert np.ptp(means) > 0.02


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A vocabulary whose token t is the t-th letter, since llama.cpp takes DRY's breakers as text."""
    path = tmp_path_factory.mktemp("gguf") / "letters.gguf"
    writer = pytest.importorskip("gguf").GGUFWriter(path, "llama")
    writer.add_tokenizer_model("llama")
    writer.add_add_space_prefix(False)
    writer.add_token_list([*string.ascii_lowercase, "<0x0A>"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    options = llama_cpp.llama_model_default_params()
    options.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), options)
    assert model
    yield llama_cpp.llama_model_get_vocab(model)
    llama_cpp.llama_model_free(model)


def test_one_token_dry_breakers_match_llama_cpp(letters):
    logits, changed = inputs.bell(1, 1, 26, 1)[0], 0
    params = gs.SamplingParams(dry_multiplier=0.8, dry_window=64, dry_breaker_ids=[5])
    for key in range(60):
        history = (inputs.integers(key, 40, 3) + 3).tolist()
        got = ours(logits, params, history)
        assert_same(got, sampled(llama_cpp, [dry(llama_cpp, params, letters, [b"f"])], logits, history))
        changed += not np.array_equal(got, ours(logits, params.replace(dry_breaker_ids=()), history))
    assert changed > 20


def spelled(text):
    return [string.ascii_lowercase.index(letter) for letter in text]


def with_breakers(breakers, letters, history):
    """Our probabilities, and llama.cpp's scores."""
    logits = inputs.bell(1, 1, 26, 1)[0]
    params = gs.SamplingParams(dry_multiplier=0.8, dry_base=1.2, dry_allowed_length=1, dry_window=64)
    theirs = dry(llama_cpp, params, letters, [each.encode() for each in breakers])
    got = ours(logits, params.replace(dry_breaker_sequences=[*map(spelled, breakers)]), history)
    return got, sampled(llama_cpp, [theirs], logits, history)


@pytest.mark.parametrize(
    "breakers", [["de"], ["dd"], ["def", "fe"], ["ef", "eff"], ["ded", "g"]], ids="+".join
)
def test_dry_breakers_of_several_tokens(breakers, letters):
    changed = 0
    for key in range(60):
        block = (inputs.integers(key, 12, 3) + 3).tolist()
        history = [*block, 6, *block, 6, *block[: key % 12]]
        got, scores = with_breakers(breakers, letters, history)
        assert_same(got, scores)
        changed += not np.array_equal(got, with_breakers([], letters, history)[0])
    assert changed > 20


def test_llama_cpp_starts_after_a_breaker_that_lies_inside_another(letters):
    history = spelled("defabcdefab")
    got, scores = with_breakers(["def", "e"], letters, history)
    assert_same(got, with_breakers(["def"], letters, history)[1])
    assert np.array_equal(scores, with_breakers(["e"], letters, history)[1])
    assert np.abs(got - softmax(scores)).max() > 1e-4
