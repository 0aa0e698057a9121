"""Holds a backend to tests/float64.py, within the promised tolerances."""

import float64
import numpy as np
from float64 import LOGPROB_TOLERANCE, TOLERANCE

import gpusample as gs
from gpusample.rules.exact import HUGE
from gpusample.rules.recipe import recipe_of
from gpusample.rules.reference import scores_of
from gpusample.rules.row import Row

_FIELDS_OF = {
    "temperature": ("temperature", "dynatemp_range", "dynatemp_exponent"),
    "xtc": ("xtc_probability", "xtc_threshold"),
}


def float32_scores(logits, params, prompt, accepted, mask, unconditional, start):
    """The tolerances are promised from these on. No public call shows the scores of a history."""
    history = np.array([*prompt, *accepted], np.int32)
    row = Row(
        params,
        recipe_of(params).operands,
        params.seed,
        len(accepted),
        history,
        len(prompt),
        start,
        logits,
        unconditional,
        mask,
    )
    with np.errstate(all="ignore"):
        scores = scores_of(row)
    scores = np.where(np.abs(scores) == HUGE, np.copysign(np.float32(np.inf), scores), scores)
    wanted = float64.scores(logits, params, prompt, accepted, mask, unconditional, start)
    # Guidance can put a score on either side of a rounding boundary.
    coarse = params.round_bf16 and params.guidance_scale != 1
    np.testing.assert_allclose(scores, wanted, rtol=2**-7 if coarse else 1e-5, atol=0.5 if coarse else 1e-4)
    return scores


def checked_survivors(scores, params, position, target):
    """Follows the chain a stage at a time, since a token within tolerance of one cut changes the next."""
    order, settings, prefixes = float64.order_of(params), {}, []
    for stage in order:
        settings.update({name: getattr(params, name) for name in _FIELDS_OF.get(stage, (stage,))})
        prefixes.append(
            gs.SamplingParams(**settings, order=order, min_keep=params.min_keep, seed=params.seed)
        )
    rows = gs.filter_logits(np.tile(scores, (len(order), 1)), prefixes, position=position, **target)
    survivors, coin = float64.Survivors.of(scores), float64.xtc_coin(params.seed, position)
    for stage, row in zip(order, rows, strict=True):
        got = row[survivors.columns] > -np.inf
        assert got.sum() == (row > -np.inf).sum(), f"{stage} brought a token back"
        np.testing.assert_array_equal(row[survivors.columns[got]], survivors.scores[got])
        bounds = [float64.kept(stage, survivors, params, coin, slack) for slack in (-TOLERANCE, 0, TOLERANCE)]
        assert not np.any(np.all(bounds, axis=0) & ~got), f"{stage} dropped too much"
        assert not np.any(got & ~np.any(bounds, axis=0)), f"{stage} kept too much"
        survivors = float64.after(stage, survivors, params, got)
    return survivors


def _check_logprobs(result, ranked, token, count, start):
    place = ranked.columns.tolist().index(token - start)
    shown = min(count, len(ranked))
    assert result.ranks[0] == place + 1
    assert result.top_ids[0].tolist() == (ranked.columns[:shown] + start).tolist() + [-1] * (count - shown)
    wanted = np.append(ranked.logprobs[[place, *range(shown)]], [-np.inf] * (count - shown))
    got = np.append(result.logprobs, result.top_logprobs[0])
    # Far below zero, float32 itself is coarser than the tolerance.
    near = wanted > -200
    np.testing.assert_allclose(got[near], wanted[near], rtol=0, atol=LOGPROB_TOLERANCE)
    np.testing.assert_allclose(np.maximum(got[~near], -1e29), np.maximum(wanted[~near], -1e29), rtol=1e-4)


def assert_agrees(target, logits, params, prompt=(), accepted=(), mask=None, unconditional=None, start=0):
    """Checks one row's scores, cuts, probabilities, token, status and logprobs."""
    scores = float32_scores(logits, params, prompt, accepted, mask, unconditional, start)
    with gs.Sampler(len(logits), vocab_start=start, **target) as sampler:
        rows, options = (
            [sampler.add(params, prompt, tokens=accepted)],
            {"mask": mask, "unconditional": unconditional},
        )
        probs = sampler.probs(logits, rows, **options)[0]
        result = sampler.step(logits, rows, **options)
    token, status = int(result.tokens[0]), gs.Status.NAN * np.isnan(logits).any()
    if scores.max() == -np.inf:
        assert (token, result.status[0], probs.any()) == (-1, status | gs.Status.EMPTY, False)
        return
    assert result.status[0] == status | gs.Status.STOP * (token in params.stop_token_ids)
    survivors = checked_survivors(scores, params, len(accepted), target)
    np.testing.assert_allclose(probs, survivors.spread(len(logits)), rtol=0, atol=TOLERANCE)
    perturbed = survivors.z + float64.gumbel(survivors.columns + start, params.seed, len(accepted))
    assert token - start in survivors.columns[perturbed >= perturbed.max() - TOLERANCE]
    if params.logprobs is not None:
        ranked = (
            survivors
            if params.logprobs_mode == "processed"
            else float64.Survivors.of(float64.as_read(logits))
        )
        _check_logprobs(result, ranked, token, params.logprobs, start)
