"""Rules with a running value, which the tokens alone do not determine. A row has one at most."""

from . import adaptive_p, mirostat

RUNNING_RULES = (adaptive_p.RULE, mirostat.RULE)
