"""The watcher, in the smallest engine that could use it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusample as gs
from gpusample.integrations.banned_strings import MAX_REWINDS, BannedStrings, Watcher

pytest.importorskip("tokenizers")

from tiny_tokenizers import byte_fallback

TOKENIZER = byte_fallback(["▁", "a", "b", "c", "A", "ab", "bc", "▁a", "ca", "x", "y", "ß", "SS"])
VOCABULARY = gs.Vocabulary.from_tokenizer(TOKENIZER)


def ids(*names):
    return [TOKENIZER.token_to_id(name) for name in names]


def spelled(text):
    return [2 + byte for byte in text.encode()]


def watching(*strings):
    return Watcher(BannedStrings(strings, VOCABULARY))


def text_of(tokens):
    return b"".join(VOCABULARY.token_bytes(each, special=False) for each in tokens).decode(errors="ignore")


def banned(watcher):
    mask = watcher.mask(len(VOCABULARY))
    return [] if mask is None else np.flatnonzero(~mask).tolist()


@pytest.mark.parametrize(
    ("string", "tokens"),
    [
        ("abc", ids("a", "b", "c")),
        ("ABC", ids("▁a", "bc")),
        ("abc", ids("A", "b", "ca")),
        ("b", ids("ab")),
        ("ab", ids("a", "</s>", "b")),
        ("ab", [*ids("a"), 2 + 0xFF, *ids("b")]),
        ("ab", [*ids("a"), len(VOCABULARY) + 3, *ids("b")]),
        ("ass", ids("a", "ß")),
        ("ß", ids("SS")),
        ("é🦜", spelled("É🦜")),
        ("</s>", ids("</s>")),
    ],
)
def test_a_match_goes_back_to_the_token_where_it_began(string, tokens):
    watcher = watching(string)
    assert watcher.add(*ids("x")) == 0
    for token in tokens[:-1]:
        assert (watcher.add(token), watcher.settled) == (0, 1)
    assert watcher.add(tokens[-1]) == len(tokens)
    assert (watcher.tokens, banned(watcher)) == (ids("x"), tokens[:1])
    watcher.add(*ids("y"))
    assert (watcher.settled, banned(watcher)) == (2, [])


def test_a_part_of_a_special_tokens_name_is_not_text():
    assert watching("s").add(*ids("</s>")) == 0


def test_text_stays_held_while_a_rewind_could_open_it_again():
    watcher = watching("abc", "xy")
    assert [(watcher.add(token), watcher.settled) for token in ids("ab", "x", "y", "c")] == [
        (0, 0),
        (0, 0),
        (2, 0),
        (2, 0),
    ]
    assert banned(watcher) == ids("ab")
    watcher.add(*ids("a"))
    assert banned(watcher) == []  # "x" was banned after "ab" only


def write(strings, allowed, seed, length=12):
    """Returns the tokens, and what had been shown after each draw."""
    watcher, shown, logits = watching(*strings), [], np.zeros(len(VOCABULARY), np.float32)
    with gs.Sampler(len(VOCABULARY), backend="cpu") as sampler:
        sequence = sampler.add(gs.SamplingParams(allowed_token_ids=allowed, seed=seed))
        while len(watcher.tokens) < length:
            (token,) = sampler.step(logits, [sequence], mask=watcher.mask(len(logits))).tolist(strict=False)
            if token < 0:
                break
            sampler.rewind([sequence], watcher.add(token))
            shown.append(watcher.tokens[: watcher.settled])
        assert sequence.tokens == watcher.tokens
    return watcher.tokens, shown


LETTERS = [*ids("a", "b", "c", "A", "ab", "bc", "▁a", "ca", "</s>"), *spelled("éÉ")]


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.text("abcé ", min_size=1, max_size=3), max_size=5), st.integers(0, 1000))
def test_no_string_is_written_and_nothing_shown_is_taken_back(strings, seed):
    tokens, shown = write(strings, LETTERS, seed)
    assert not any(each in text_of(tokens).casefold() for each in strings)
    assert all(
        later[: len(earlier)] == earlier for earlier, later in zip(shown, [*shown[1:], tokens], strict=True)
    )
    assert write(strings, LETTERS, seed)[0] == tokens
    plain = write([], LETTERS, seed)[0]
    assert (tokens == plain) == (not any(each in text_of(plain).casefold() for each in strings))


def test_it_ends_when_every_continuation_is_banned():
    assert write(["aa", "ab", "ba", "bb"], ids("a", "b"), seed=1)[0] == []


def test_it_gives_up_where_trying_everything_would_take_too_long():
    watcher, draws = watching("xx"), 0
    while (mask := watcher.mask(len(VOCABULARY))) is None or mask.any():
        draws += 1
        watcher.add(*spelled("x"))  # an engine that never runs out of tokens
        assert draws <= 2 * MAX_REWINDS
    assert (watcher.tokens, draws) == ([], 2 * MAX_REWINDS)


def test_tokens_that_hold_a_string_are_not_tried_one_by_one():
    alphabet = "".join(map(chr, range(0x21, 0x7F)))
    tokens, shown = write(list(alphabet), spelled(f"{alphabet} "), seed=1, length=3)
    assert text_of(tokens) == "   "
    assert len(shown) <= 3 * 9


@pytest.mark.parametrize("strings", ["word", [""], [3], ["\ud800"], ["a" * 257], ["a"] * 20_000])
def test_bad_strings_are_refused(strings):
    with pytest.raises(gs.ParameterError, match="banned_strings"):
        BannedStrings(strings, VOCABULARY)
