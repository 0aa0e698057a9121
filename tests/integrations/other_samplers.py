"""Runs transformers' processors, llama.cpp's samplers and ours on one row."""

import ctypes
from contextlib import contextmanager

import numpy as np
from scipy.special import softmax

import gpusample as gs
from gpusample.parity import inputs

ROWS = range(0, 64, 8)


def ours(logits, params, prompt=(), accepted=(), **options):
    with gs.Sampler(len(logits), backend="cpu") as sampler:
        return sampler.probs(logits, [sampler.add(params, prompt, tokens=accepted)], **options)[0]


def untied(row):
    """float16 logits tie often, and the others break ties at a cut as their sort happens to."""
    values = row.astype(np.float32)
    order = np.argsort(-values, kind="stable")
    values[order] -= np.arange(len(values), dtype=np.float32) * 2**-17
    assert len(np.unique(values)) == len(values)
    return values


def repetitive(logits, key):
    """A prompt and accepted tokens made of the row's likeliest, which end in a repeat."""
    history = np.argsort(-logits)[inputs.integers(key, 90, 5)].tolist()
    history += history[60:65]
    return history[:50], history[50:]


def assert_same(got, scores):
    wanted = softmax(np.asarray(scores, np.float64))
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5)
    assert np.array_equal(got > 1e-30, wanted > 1e-30)


def processed(processors, logits, history):
    import torch

    # In float64, so that their rounding does not move a cut.
    scores, ids = torch.tensor(logits[None], dtype=torch.float64), torch.tensor([history], dtype=torch.long)
    for processor in processors:
        scores = processor(ids, scores)
    return scores[0].numpy()


def applied(llama, sampler, logits):
    """The logits that one of llama.cpp's samplers leaves, and the token that it drew, if it draws."""
    entries = np.zeros(len(logits), [("id", "i4"), ("logit", "f4"), ("p", "f4")])
    entries["id"], entries["logit"] = np.arange(len(logits)), logits
    candidates = llama.llama_token_data_array(
        entries.ctypes.data_as(llama.llama_token_data_p), len(logits), -1, False
    )
    llama.llama_sampler_apply(sampler, ctypes.byref(candidates))
    left = np.frombuffer(ctypes.string_at(candidates.data, candidates.size * entries.itemsize), entries.dtype)
    scores = np.full(len(logits), -np.inf)
    scores[left["id"]] = left["logit"]
    return scores, int(left["id"][candidates.selected]) if candidates.selected >= 0 else None


@contextmanager
def chained(llama, samplers):
    chain = llama.llama_sampler_chain_init(llama.llama_sampler_chain_default_params())
    for sampler in samplers:
        llama.llama_sampler_chain_add(chain, sampler)
    yield chain
    llama.llama_sampler_free(chain)


def sampled(llama, samplers, logits, history=()):
    """The logits that a chain of llama.cpp's samplers leaves."""
    with chained(llama, samplers) as chain:
        for token in history:
            llama.llama_sampler_accept(chain, token)
        return applied(llama, chain, logits)[0]


def dry(llama, params, vocab=None, breakers=()):
    texts = (ctypes.c_char_p * len(breakers))(*breakers)
    numbers = params.dry_multiplier, params.dry_base, params.dry_allowed_length, params.dry_window
    return llama.llama_sampler_init_dry(vocab, *numbers, texts, len(breakers))
