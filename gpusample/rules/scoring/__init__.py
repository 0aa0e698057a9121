"""The rules that turn logits into scores, in the order in which they apply."""

from . import bans, bias, dry, guidance, penalties, rounding, stops

SCORE_RULES = tuple(module.RULE for module in (guidance, rounding, bias, penalties, dry, bans, stops))
