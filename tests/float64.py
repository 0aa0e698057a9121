"""The rules of docs/stages.md in plain float64. It shares no code with the library."""

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

TOLERANCE = 1e-5  # of a mass or a probability
LOGPROB_TOLERANCE = 1e-4
DEFAULT_ORDER = (
    "temperature", "top_h", "top_n_sigma", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff",
    "eta_cutoff", "xtc",
)  # fmt: skip
_TINY, _HUGE = 2.0**-126, float(np.float32(1e30))


def philox(counter, key):
    """On Python integers or uint64 arrays."""
    (a, b, c, d), (first, second) = counter, key
    for _ in range(10):
        (high_a, low_a), (high_c, low_c) = divmod(a * 0xD2511F53, 2**32), divmod(c * 0xCD9E8D57, 2**32)
        a, b, c, d = high_c ^ b ^ first, low_c, high_a ^ d ^ second, low_a
        first, second = (first + 0x9E3779B9) % 2**32, (second + 0xBB67AE85) % 2**32
    return a, b, c, d


def uniform(tokens, seed, position, stream=0):
    tokens = np.asarray(tokens, np.uint64)

    def word(j):
        counter = [tokens // 4, *(np.full_like(tokens, value) for value in (j, position, stream))]
        return np.choose((tokens % 4).astype(int), philox(counter, (seed % 2**32, seed // 2**32))).astype(
            float
        )

    return (word(0) * 2**32 + word(1) + 0.5) / 2**64


def gumbel(tokens, seed, position, stream=0):
    return -np.log(-np.log1p(-uniform(tokens, seed, position, stream)))


def as_read(logits):
    values = np.array(logits, np.float64)
    values[np.isnan(values) | (values <= -_HUGE)] = -np.inf
    values[values >= _HUGE] = np.inf
    values[np.abs(values) < _TINY] = 0
    return values


def _repeat_length(history, place, breakers):
    length = 0
    while length < min(place, 256):
        token = history[-1 - length]
        if token in breakers or token != history[place - 1 - length]:
            break
        length += 1
    return length


def _last(history, window):
    return history if window is None else history[max(0, len(history) - window) :]


def _banned(params, history):
    for *lead, token in params.bad_words_ids:
        if _last(history, len(lead)) == lead:
            yield token
    if size := params.no_repeat_ngram_size:
        for place in range(size - 1, len(history)):
            if history[place - size + 1 : place] == _last(history, size - 1):
                yield history[place]


def scores(logits, params, prompt=(), accepted=(), mask=None, unconditional=None, start=0):
    values, history = as_read(logits), [*prompt, *accepted]
    ids = range(start, start + len(values))

    def change(token, rule):
        if token in ids and math.isfinite(values[token - start]):
            values[token - start] = np.clip(
                rule(values[token - start]), -_HUGE * (1 - 1e-7), _HUGE * (1 - 1e-7)
            )

    def ban(tokens):
        values[[token - start for token in tokens if token in ids]] = -np.inf

    if params.guidance_scale != 1:
        for token, u in zip(ids, as_read(unconditional), strict=True):
            if math.isfinite(u):
                change(token, lambda score, u=u: u + params.guidance_scale * (score - u))
    if params.round_bf16:
        fraction, exponent = np.frexp(values)
        values[:] = np.ldexp(np.rint(fraction * 256), exponent - 8)
    for token, bias in (params.logit_bias or {}).items():
        change(token, lambda score, bias=bias: score + bias)
        ban([token] if bias == -math.inf else [])

    everything = Counter(_last(history, params.penalty_window))
    generated = Counter(_last(list(accepted), params.penalty_window))
    for token, count in (generated if params.penalize_prompt == "none" else everything).items():
        factor = params.repetition_penalty ** (count if params.repetition_compounds else 1)
        change(token, lambda score, factor=factor: score * factor if score < 0 else score / factor)
    for token, count in (everything if params.penalize_prompt == "all" else generated).items():
        change(token, lambda score, c=count: score - params.frequency_penalty * c - params.presence_penalty)

    recent, longest = _last(history, params.dry_window) if params.dry_multiplier else [], Counter()
    for place, token in enumerate(recent):
        longest[token] = max(longest[token], _repeat_length(recent, place, params.dry_breaker_ids))
    for token, length in longest.items():
        if length >= params.dry_allowed_length and token not in params.dry_breaker_ids:
            penalty = params.dry_multiplier * params.dry_base ** (length - params.dry_allowed_length)
            change(token, lambda score, penalty=penalty: score - penalty)

    if mask is not None:
        values[~mask] = -np.inf
    if params.allowed_token_ids is not None:
        ban(set(ids) - set(params.allowed_token_ids))
    ban(_banned(params, history))
    others = set(np.flatnonzero(values > -np.inf) + start) - set(params.stop_token_ids)
    if len(accepted) < params.min_tokens and others:
        ban(params.stop_token_ids)
    return values


@dataclass(frozen=True)
class Survivors:
    columns: np.ndarray  # in rank order
    scores: np.ndarray
    scale: float = 1.0

    @classmethod
    def of(cls, scores):
        scores = np.asarray(scores, np.float64)
        order = np.argsort(-scores, kind="stable")[: np.count_nonzero(scores > -np.inf)]
        return cls(order, scores[order])

    def __len__(self):
        return len(self.columns)

    def keep(self, kept):
        return replace(self, columns=self.columns[kept], scores=self.scores[kept])

    @property
    def z(self):
        with np.errstate(invalid="ignore"):
            return np.where(self.scores == self.scores[0], 0, (self.scores - self.scores[0]) * self.scale)

    @property
    def logprobs(self):
        return self.z - np.log1p(np.exp(self.z[1:]).sum())

    @property
    def p(self):
        return np.exp(self.logprobs)

    @property
    def entropy(self):
        return -np.dot(self.p[self.p > 0], self.logprobs[self.p > 0])

    def spread(self, width):
        row = np.zeros(width)
        row[self.columns] = self.p if len(self) else 0
        return row


def order_of(params):
    return [*params.order, *(stage for stage in DEFAULT_ORDER if stage not in params.order)]


def temperature_of(survivors, params):
    if not params.dynatemp_range or len(survivors) == 1:
        return params.temperature
    low, high = max(0, params.temperature - params.dynatemp_range), params.temperature + params.dynatemp_range
    return low + (high - low) * (survivors.entropy / math.log(len(survivors))) ** params.dynatemp_exponent


def _typical(survivors, params, slack):
    distances = np.abs(-survivors.logprobs - survivors.entropy)
    order = np.argsort(distances)
    nearer = np.searchsorted(distances[order], distances * (1 - slack) - slack)
    mass = np.append(0, np.cumsum(survivors.p[order]))[nearer]
    if slack < 0:  # a token's own ties are never nearer than it is
        _, group, sizes = np.unique(survivors.scores, return_inverse=True, return_counts=True)
        ties = sizes[group] * np.isfinite(distances)
        nearer, mass = nearer - ties, mass - ties * survivors.p
    return (mass < params.typical_p + slack) | (nearer < params.min_keep)


def _top_h(survivors, top_h, slack):
    first, keep = survivors.keep(slice(100)), np.zeros(len(survivors), bool)
    through = np.cumsum(-first.p * np.where(first.p > 0, first.logprobs, 0))
    keep[:100] = top_h == 1 or through <= top_h * through[-1] + slack
    keep[0] = True
    return keep


def kept(stage, survivors, params, coin, slack=0.0):
    """Which survivors a stage keeps. A positive slack moves its threshold outward, a negative one inward."""
    place, values = np.arange(len(survivors)), survivors.scores
    everything, least = place >= 0, place < params.min_keep

    def at_least(probability, logs=survivors.logprobs):
        if probability == 0:
            return everything
        return logs >= math.log(probability) - slack

    match stage:
        case "temperature" if temperature_of(survivors, params) == 0:
            return place == 0
        case "top_h" if params.top_h is not None:
            return _top_h(survivors, params.top_h, slack)
        case "top_n_sigma" if params.top_n_sigma:
            if values[0] == np.inf:
                return values == np.inf
            return values[0] - values <= params.top_n_sigma * (values - values[0]).std() * (1 + slack)
        case "top_k" if params.top_k == 1:
            return place == 0
        case "top_k" if params.top_k > 1:
            return values >= values[: params.top_k][-1]
        case "top_p" if params.top_p < 1:
            return least | (np.cumsum(survivors.p) - survivors.p < params.top_p + slack)
        case "min_p":
            return least | at_least(params.min_p, survivors.z) | (values == values[0])
        case "typical_p" if params.typical_p < 1:
            return _typical(survivors, params, slack)
        case "epsilon_cutoff":
            return least | at_least(params.epsilon_cutoff)
        case "eta_cutoff":
            eta = params.eta_cutoff
            return least | at_least(min(eta, math.sqrt(eta) * math.exp(-survivors.entropy)))
        case "xtc" if coin < params.xtc_probability:
            slack = -slack  # a lower threshold drops more
            dropped = np.count_nonzero(at_least(params.xtc_threshold)) - 1
            return place >= dropped if len(survivors) - dropped >= params.min_keep else everything
    return everything


def after(stage, survivors, params, keep):
    if stage == "temperature" and (temperature := temperature_of(survivors, params)):
        survivors = replace(survivors, scale=min(max(1 / temperature, _TINY), 2.0**128))
    return survivors.keep(keep)


def xtc_coin(seed, position):
    return uniform([0], seed, position, stream=1)[0]


def final(row_scores, params, position=0):
    survivors, coin = Survivors.of(row_scores), xtc_coin(params.seed or 0, position)
    for stage in order_of(params) if len(survivors) else ():
        survivors = after(stage, survivors, params, kept(stage, survivors, params, coin))
    return survivors
