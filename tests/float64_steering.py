"""Float64 definitions of the rules that steer a sequence, and of users' stages. They use no library code."""

import math
from dataclasses import fields, replace
from types import SimpleNamespace

import float64
import numpy as np


def ends_with(tokens, ending):
    return len(ending) <= len(tokens) and list(tokens[len(tokens) - len(ending) :]) == list(ending)


def ends_of(tokens, part):
    """Each length at which the tokens end with the part."""
    return [stop for stop in range(len(tokens) + 1) if ends_with(tokens[:stop], part)]


def _dry_penalties(params, history):
    recent = history if params.dry_window is None else history[max(0, len(history) - params.dry_window) :]
    breakers = [*([token] for token in params.dry_breaker_ids), *map(list, params.dry_breaker_sequences)]
    free = len(recent) - max((stop for ids in breakers for stop in ends_of(recent, ids)), default=0)
    penalties = {}
    for place, token in enumerate(recent):
        length = max(n for n in range(min(free, place) + 1) if ends_with(recent, recent[place - n : place]))
        if length >= params.dry_allowed_length and [token] not in breakers:
            penalty = params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
            penalties[token] = max(penalties.get(token, 0), penalty)
    return penalties


def scores(logits, params, prompt, accepted, mask):
    history, biases = [*prompt, *accepted], dict(params.logit_bias or {})
    for (*lead, token), bias in params.sequence_bias:
        if ends_with(history, lead):
            biases[token] = biases.get(token, 0) + bias
    suppressed = [] if accepted else [[token] for token in params.begin_suppress_ids]
    suppressed += [[token] for token in params.min_tokens_ids if len(accepted) < params.min_tokens]
    plain = {field.name: getattr(params, field.name) for field in fields(params)}
    plain.update(logit_bias=biases, bad_words_ids=[*params.bad_words_ids, *suppressed], dry_multiplier=0)
    values = float64.scores(logits, SimpleNamespace(**plain), prompt, accepted, mask)
    for token, penalty in _dry_penalties(params, history).items() if params.dry_multiplier else ():
        values[token] -= penalty
    return values


def _closing_token(params, history):
    starts = [] if params.thinking_budget is None else ends_of(history, params.thinking_start_ids)
    if not starts:
        return None
    thought = history[starts[-1] :]
    if ends_of(thought, params.thinking_end_ids) or len(thought) < params.thinking_budget:
        return None
    closing = params.thinking_closing_ids or params.thinking_end_ids
    return next(closing[n] for n in reversed(range(len(closing))) if ends_with(thought, closing[:n]))


def forced(params, prompt, accepted, mask):
    token = (params.forced_ids or {}).get(len(accepted), _closing_token(params, [*prompt, *accepted]))
    return None if token is None or (mask is not None and not mask[token]) else token


def is_loop(params, accepted):
    periods = range(params.loop_min_period, min(params.loop_max_period, len(accepted)) + 1)
    repeats = (ends_with(accepted, accepted[-period:] * params.loop_count) for period in periods)
    return len(accepted) >= params.min_tokens and any(repeats)


class Readings:
    """The first argument of a user's function, as plain numbers. Its decisions are the survivors."""

    exp, log, sqrt, minimum, maximum, where = (
        np.exp,
        np.log,
        np.sqrt,
        np.minimum,
        np.maximum,
        staticmethod(np.where),
    )

    def __init__(self, survivors, position):
        self._all, self.position, self.count = survivors, position, len(survivors)
        self.best_p, self.entropy = survivors.p[0], survivors.entropy
        self.best_score, self.mean_score = survivors.scores[0], survivors.scores.mean()
        self.std_score = survivors.scores.std()

    def first(self, k):
        return self._all.keep(slice(max(int(k), 1)))

    def with_p_at_least(self, x):
        return self.first(np.sum(self._all.p >= x))

    def with_score_at_least(self, x):
        return self.first(np.sum(self._all.scores >= x))

    def with_mass(self, p):
        return self.first(np.sum(np.cumsum(self._all.p) - self._all.p < p))

    def at_temperature(self, t):
        return replace(self._all, scale=1 / t) if t > 0 else self.first(1)


class Chain:
    """A sequence. `functions` are the user's stages by name, each taking only the survivors."""

    def __init__(self, params, prompt=(), functions=None):
        self.params, self.prompt, self.functions, self.accepted = params, list(prompt), functions or {}, []
        self.mu = 2 * (params.mirostat_tau or 0)
        self.weight = 1 / (1 - params.adaptive_decay)
        self.total = (params.adaptive_target or 0) * self.weight

    def _filtered(self, logits, mask):
        params, position = self.params, len(self.accepted)
        if (token := forced(params, self.prompt, self.accepted, mask)) is not None:
            return float64.Survivors(np.array([token]), np.zeros(1))
        survivors = float64.Survivors.of(scores(logits, params, self.prompt, self.accepted, mask))
        coin = float64.xtc_coin(params.seed, position)
        for stage in dict.fromkeys([*float64.order_of(params), *self.functions]):
            if stage in self.functions:
                survivors = self.functions[stage](Readings(survivors, position))
                continue
            keep = float64.kept(stage, survivors, params, coin)
            if stage != "xtc" or set(survivors.columns[~keep]).isdisjoint(params.xtc_protected_ids):
                survivors = float64.after(stage, survivors, params, keep)
        return survivors

    def step(self, logits, mask=None):
        """Draws and accepts a token. Returns the distribution that it came from."""
        params, survivors = self.params, self._filtered(logits, mask)
        if params.mirostat_tau is not None:
            survivors = survivors.keep(slice(max(np.sum(-survivors.logprobs / math.log(2) <= self.mu), 1)))
        z = survivors.z
        if params.adaptive_target is not None:
            aim = np.clip(2 * params.adaptive_target - self.total / self.weight, 0, 1)
            x = np.abs(survivors.p - aim) / 0.3
            z = 5 - 10 * x**2 / (1 + x)
        drawn = np.argmax(z + float64.gumbel(survivors.columns, params.seed, len(self.accepted)))
        self.accepted.append(int(survivors.columns[drawn]))
        self.mu -= params.mirostat_eta * (-math.log2(survivors.p[drawn]) - (params.mirostat_tau or 0))
        self.total = survivors.p[drawn] + params.adaptive_decay * self.total
        self.weight = 1 + params.adaptive_decay * self.weight
        distribution = np.zeros(len(logits))
        distribution[survivors.columns] = np.exp(z) / np.exp(z).sum()
        return distribution
