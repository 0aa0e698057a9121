"""Banned strings, loops, forced tokens and running values in our `Llama`, on a small random model."""

import gc
import itertools
import pickle
import re
import weakref

import llama_cpp
import numpy as np
import pytest
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

import gpusample as gs
from benchmarks.engines.llama_cpp import write_random_model
from gpusample.integrations.llama_cpp import Llama

P = gs.SamplingParams
OPTIONS = {"n_ctx": 256, "n_threads": 1, "n_threads_batch": 1, "verbose": False}
VOCAB, END = 2000, 1999
PROMPT = [70, 71, 72]
grammar_of = llama_cpp.LlamaGrammar.from_string


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("gguf") / "random.gguf"
    write_random_model(path, VOCAB, width=64, layers=1)
    return str(path)


@pytest.fixture
def llama(model_path):
    return Llama(model_path, backend="cpu", seed=7, **OPTIONS)


def ids_of(llama, letters):
    return [llama.vocabulary.encode(letter)[0] for letter in letters]


def only(llama, letters, **fields):
    llama.extra = P(allowed_token_ids=ids_of(llama, letters), **fields)


def reply_of(llama, **arguments):
    """The text and the finish reason, which a stream must repeat."""
    arguments = {"seed": 7, "max_tokens": 40, "temperature": 20, "top_p": 1, "min_p": 0} | arguments
    llama.reset()
    (whole,) = llama(PROMPT, **arguments)["choices"]
    llama.reset()
    parts = [chunk["choices"][0] for chunk in llama(PROMPT, stream=True, **arguments)]
    assert "".join(part["text"] for part in parts) == whole["text"]
    assert [part["finish_reason"] for part in parts if part["finish_reason"]] == [whole["finish_reason"]]
    return whole["text"], whole["finish_reason"]


def drawn(llama, count, prompt=PROMPT, **arguments):
    """The tokens, and the context and logits of each draw."""
    draws = []
    record = [lambda ids, logits: draws.append((ids.tolist(), logits.copy())) or logits]
    return list(itertools.islice(llama.generate(prompt, logits_processor=record, **arguments), count)), draws


def replayed(params, draws, prompt=PROMPT, mask=None):
    with gs.Sampler(VOCAB, backend="cpu") as sampler:
        sequence = sampler.add(params.replace(seed=7), prompt)
        return [sampler.step(logits, [sequence], mask=mask).tolist()[0] for _, logits in draws]


def test_mirostat_2_skips_the_filters_and_the_temperature_as_in_the_stock_class(llama, model_path):
    arguments = {"mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.4, "top_k": 1, "temp": 0.01}
    tokens, draws = drawn(llama, 24, **arguments)
    assert tokens == replayed(P(mirostat_tau=3, mirostat_eta=0.4), draws) != replayed(P(), draws)
    greedy = replayed(P(temperature=0), draws[:1])
    assert drawn(llama, 1, **arguments | {"temp": 0})[0] == greedy

    stock = llama_cpp.Llama(model_path, seed=7, **OPTIONS)
    texts = []
    for changes in ({}, {"top_k": 0, "temp": 9}):
        stock.reset()
        texts.append(list(itertools.islice(stock.generate(PROMPT, **arguments | changes), 24)))
    assert texts[0] == texts[1]


@pytest.mark.parametrize("top_k", [0, 5], ids=["whole mask", "leading tokens"])
def test_forcing_and_a_running_value_under_a_grammar(llama, top_k):
    first, second, start, end, refused = ids_of(llama, "QZ[]e")
    llama.extra = P(
        adaptive_target=0.2,
        adaptive_decay=0.5,
        forced_ids={1: first, 2: refused},
        thinking_budget=8,
        thinking_start_ids=[start],
        thinking_end_ids=[end],
        thinking_closing_ids=[second, end],
    )
    prompt, pieces = [70, start], map(llama.vocabulary.token_bytes, range(VOCAB))
    allowed = np.array([bool(re.fullmatch(rb"[A-Za-df-z \]]+", piece)) for piece in pieces])
    grammar = grammar_of(r"root ::= [A-Za-df-z \]]{200}")
    tokens, draws = drawn(llama, 20, prompt, grammar=grammar, top_k=top_k, temp=1, top_p=1, min_p=0)
    assert tokens == replayed(llama.extra.replace(top_k=top_k), draws, prompt, allowed)
    assert (tokens[1], tokens[8:10]) == (first, [second, end])
    assert tokens[2] != refused


def test_a_reused_prefix_counts_as_a_prompt_and_brings_no_running_value(llama):
    start, end = ids_of(llama, "[]")
    llama.extra = P(
        thinking_budget=12, thinking_start_ids=[start], thinking_end_ids=[end], forced_ids={0: 80}
    )
    arguments = {"mirostat_mode": 2, "mirostat_eta": 1}
    prompt = [70, start]
    prompt += drawn(llama, 8, prompt, **arguments)[0]
    llama.reset = None  # so it can only go on from its cache
    tokens, draws = drawn(llama, 12, prompt, **arguments)
    assert tokens == replayed(llama.extra.replace(mirostat_tau=5, mirostat_eta=1), draws, prompt)
    assert (tokens[0], tokens[4]) == (80, end)


def test_extra_takes_llama_cpps_keys_with_text(llama):
    keys = {"dry_multiplier": 2, "dry_sequence_breakers": ["#%"], "bad_words": ["#"], "ignore_eos": True}
    keys |= {
        "reasoning_budget_tokens": 3,
        "reasoning_budget_start_tag": "[",
        "reasoning_budget_end_tags": "]",
    }
    keys |= {"repetition_detection": {"max_pattern_size": 9, "min_count": 4}}
    keys |= {"samplers": ["dry", "temperature", "adaptive_p"], "adaptive_target": 0.4}
    start, end = ids_of(llama, "[]")
    expected = P(
        dry_multiplier=2,
        dry_window=64,
        **llama.vocabulary.dry_breakers(["#%"]),
        bad_words_ids=[*llama.vocabulary.bad_words(["#"]), [END]],
        thinking_budget=3,
        thinking_start_ids=[start],
        thinking_end_ids=[end],
        loop_max_period=9,
        loop_count=4,
        adaptive_target=0.4,
        order=["temperature"],
    )
    assert Llama(llama.model_path, extra=keys, backend="cpu", **OPTIONS).extra == expected


@pytest.mark.parametrize(
    "keys",
    [
        {"temperature": 1},
        {"mirostat": 2},
        {"repeat_last_n": -1},
        {"dynatemp_low": 0.5, "dynatemp_high": 1.5},
        {"banned_strings": ["a"]},
        {"dry_multipler": 1},
        {"adaptive_target": 0.4},
        {"penalize_prompt": "repetition"},
        {"penalize_prompt": "some"},
        {"penalize_prompt": "all", "penalizePrompt": "none"},
        {"rep_pen_range": 0},
        {"rep_pen_slope": 0.7},
        {"rep_pen_decay": 9},
        {"logprobs_mode": "processed"},
        {"post_sampling_probs": True},
        {"grammar": 'root ::= "a"'},
        {"n_predict": 5},
        {"generation_settings": {"temperature": 1}},
    ],
    ids=str,
)
def test_no_key_of_extra_is_dropped(llama, keys):
    with pytest.raises(gs.ParameterError, match=next(iter(keys))):
        llama.extra = keys
    assert llama.extra == P()


@pytest.mark.parametrize(
    "fields", [{"penalize_prompt": "all"}, {"penalize_prompt": "none", "repetition_compounds": True}], ids=str
)
def test_keys_of_extra_tune_a_calls_penalties(llama, fields):
    biases = {70: 30, 71: 25, 300: 20}

    def tokens(extra):
        llama.extra = extra
        llama.reset()
        return drawn(llama, 12, temp=0, repeat_penalty=1.4)[0]

    assert tokens(fields | {"logit_bias": biases}) == tokens(P(**fields, logit_bias=biases))
    assert tokens(fields | {"logit_bias": biases}) != tokens({"logit_bias": biases})


def test_processed_logprobs_are_refused_in_a_call_that_asks_for_logprobs(model_path):
    llama = Llama(model_path, extra=P(logprobs_mode="processed"), logits_all=True, backend="cpu", **OPTIONS)
    llama(PROMPT, max_tokens=1)
    with pytest.raises(gs.ParameterError, match="logprobs_mode"):
        llama(PROMPT, max_tokens=1, logprobs=1)


def test_a_forced_end_beats_min_tokens(llama):
    only(llama, "a", min_tokens=9, forced_ids={2: END})
    assert reply_of(llama) == ("aa", "stop")


def test_a_loop_ends_the_text(llama):
    only(llama, "a", loop_max_period=4, loop_count=5)
    assert reply_of(llama) == ("aaaaa", "length")
    assert reply_of(llama, stop="aaaaa") == ("", "stop")
    assert list(llama.generate(PROMPT)) == ids_of(llama, "aaaaa")
    (choice,) = llama.create_chat_completion([{"role": "user", "content": "Hi"}])["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("aaaaa", "length")


def test_no_text_holds_a_banned_string_and_a_seed_repeats(llama):
    only(llama, "abcAB")
    banned = ["ab", "BCa", "ccc"]
    assert all(each.lower() in reply_of(llama, max_tokens=200)[0].lower() for each in banned)
    llama.banned_strings = banned
    texts = [reply_of(llama, seed=seed)[0] for seed in range(4)]
    assert [len(text) for text in set(texts)] == [40] * 4
    assert not re.search("ab|bca|ccc", " ".join(texts), re.IGNORECASE)
    assert reply_of(pickle.loads(pickle.dumps(llama)), seed=0)[0] == texts[0]


def test_a_string_that_never_comes_changes_nothing(llama):
    only(llama, "abc")
    expected = reply_of(llama), reply_of(llama, stop="ca")
    llama.banned_strings = ["abz", "cz"]
    assert (reply_of(llama), reply_of(llama, stop="ca")) == expected


@pytest.mark.parametrize(
    "options",
    [{}, {"logits_all": True}, {"draft_model": LlamaPromptLookupDecoding()}],
    ids=["plain", "logits_all", "drafts"],
)
def test_the_cache_and_the_sequence_go_back(model_path, options):
    llama = Llama(model_path, backend="cpu", seed=7, banned_strings=["abc", "ca"], **OPTIONS | options)
    only(llama, "abcd", adaptive_target=0.3, adaptive_decay=0.5)
    tokens, draws = drawn(llama, 60, temp=5, frequency_penalty=0.5, top_k=0, top_p=1, min_p=0)
    assert len(draws) > 66

    stock = llama_cpp.Llama(model_path, logits_all=True, **OPTIONS)
    stock.eval(PROMPT + tokens)
    params = llama.extra.replace(temperature=5, frequency_penalty=0.5, penalty_window=64, seed=7)
    with gs.Sampler(VOCAB, backend="cpu") as sampler:
        sequence = sampler.add(params, PROMPT)
        for position, token in enumerate(tokens):
            *tried, last = [row for context, row in draws if context == PROMPT + tokens[:position]]
            np.testing.assert_allclose(last, stock.scores[len(PROMPT) + position - 1], atol=0.05)
            mask = np.ones(VOCAB, bool)
            for row in tried:
                mask[sampler.step(row, [sequence], mask=mask, accept=False).tolist()] = False
            assert sampler.step(last, [sequence], mask=mask).tolist() == [token]


@pytest.mark.parametrize("banned", [["a", "b"], ["aa", "ab", "ba", "bb"]], ids="+".join)
def test_the_text_ends_where_every_continuation_is_banned(llama, banned):
    only(llama, "ab")
    llama.banned_strings = banned
    assert reply_of(llama) == ("", "length")


def test_held_text_comes_out_at_every_kind_of_end(llama):
    llama.banned_strings = ["ab"]
    only(llama, "a")
    assert reply_of(llama, max_tokens=5) == ("aaaaa", "length")
    assert len(drawn(llama, 1000)[0]) == llama.n_ctx() - len(PROMPT)
    assert reply_of(llama, stopping_criteria=lambda ids, _: len(ids) == len(PROMPT) + 3) == ("aaa", "stop")
    only(llama, "a", forced_ids={2: END})
    assert reply_of(llama) == ("aa", "stop")


def test_max_tokens_bounds_the_draws_of_a_text_that_never_settles(llama):
    llama.banned_strings, draws = ["ab"], []
    only(llama, "a")
    llama(PROMPT, max_tokens=5, logits_processor=[lambda ids, logits: draws.append(ids) or logits])
    assert len(draws) == 5


@pytest.mark.parametrize("top_k", [0, 1, 3])
def test_banned_strings_under_a_grammar(llama, top_k):
    grammar = grammar_of('root ::= (("bat" | "car" | "dog" | "Cow") ","){6}')
    llama.banned_strings = ["bat", "DOG", "cow,cow"]
    for seed in range(3):
        text, reason = reply_of(llama, grammar=grammar, seed=seed, top_k=top_k)
        assert re.fullmatch("(car,|Cow,(?!Cow)){6}", text)
        assert reason == "stop"
    llama.banned_strings = ["b", "c", "d"]
    assert reply_of(llama, grammar=grammar, top_k=top_k) == ("", "length")


def test_the_leading_tokens_leave_out_the_banned(llama):
    llama.banned_strings = list("abcdefghijklmnopqrstuvw")
    llama.extra = P(allowed_token_ids=range(VOCAB))  # a rule under which the whole mask is made
    grammar = grammar_of("root ::= [ -~]{200}")
    expected = reply_of(llama, grammar=grammar, max_tokens=20, top_k=3)
    llama.extra = P()
    assert reply_of(llama, grammar=grammar, max_tokens=20, top_k=3) == expected
    assert len(expected[0]) >= 20


def test_tokens_cannot_be_sent_past_the_watcher(llama):
    llama.banned_strings = ["never"]
    stream = llama.generate(PROMPT)
    next(stream)
    with pytest.raises(gs.ParameterError, match="banned_strings"):
        stream.send([5])


@pytest.mark.parametrize("bad", ["one string", [""], [5]], ids=str)
def test_bad_banned_strings_are_refused_before_the_model_is_read(bad):
    with pytest.raises(gs.ParameterError, match="banned_strings"):
        Llama("never-opened.gguf", banned_strings=bad)


@pytest.mark.parametrize(
    "field",
    [{"adaptive_target": 0.3}, {"loop_max_period": 2}, {"forced_ids": {0: 5}}, {"begin_suppress_ids": [5]}],
    ids=str,
)
def test_sample_alone_refuses_what_follows_a_whole_text(llama, field):
    llama.eval(PROMPT)
    with pytest.raises(gs.ParameterError, match="mirostat_mode follows"):
        llama.sample(mirostat_mode=2)
    llama.extra = P(**field)
    with pytest.raises(gs.ParameterError, match=f"{next(iter(field))} follows"):
        llama.sample()


def test_a_dropped_model_is_freed_at_once(model_path):
    llama = Llama(model_path, backend="cpu", banned_strings=["a"], **OPTIONS)
    llama(PROMPT, grammar=grammar_of("root ::= [a-z]+"), top_k=0)
    gc.disable()
    try:
        reference = weakref.ref(llama)
        del llama
        assert reference() is None
    finally:
        gc.enable()
