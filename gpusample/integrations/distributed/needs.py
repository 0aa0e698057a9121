"""How much of the other ranks' columns a row needs.

Score rules treat each token on its own, so a token among the best k of a row is among the best k of its
shard. The exception, `min_tokens`, frees stop tokens only where nothing else is allowed. A shard that does so
alone merely offers tokens that the draw bans again.
"""

from enum import Enum, auto

from ...params import SamplingParams
from ...rules.amendments import forcing, thinking
from ...rules.recipe import recipe_of
from ...rules.scoring import SCORE_RULES

# With the forcing rules, the rank that holds a forced token offers it just if its mask allows it.
_SCOUTS_FIELDS = [
    field.name
    for fields in (*(rule.fields for rule in SCORE_RULES), forcing.RULE.fields, thinking.RULE.fields)
    for field in fields
]


class Need(Enum):
    BEST = auto()  # each shard's best tokens, as many as the first cut can keep
    WINNERS = auto()  # each shard's best token, and then the winner of its race
    EVERYTHING = auto()


def need_of(params: SamplingParams, shows_survivors: bool) -> Need:
    recipe = recipe_of(params)
    has_logprobs = params.logprobs is not None or bool(params.logprob_token_ids)
    if has_logprobs and params.logprobs_mode == "raw":  # the bits of their total depend on the order of a sum
        return Need.EVERYTHING
    if recipe.first_count:
        return Need.BEST
    return Need.EVERYTHING if recipe.filters or has_logprobs or shows_survivors else Need.WINNERS


def scouts_params(params: SamplingParams) -> SamplingParams:
    """Parameters whose survivors are a shard's best tokens under `params`, with any that tie."""
    kept = {name: getattr(params, name) for name in _SCOUTS_FIELDS}
    return SamplingParams(**kept, top_k=recipe_of(params).first_count or 1, seed=0)
