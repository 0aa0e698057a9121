"""Mirostat 2 keeps the tokens whose surprise is at most mu, and steers mu so that the drawn ones' is tau."""

from .. import exact
from ..exact import LOG2_E, F, saturate
from ..fields import Field, not_negative, optional
from ..row import Row
from ..stages import Ask, Stage, Step
from ..survivors import Survivors
from .declaration import RunningRule, Value, operands, value_of


def _keep(survivors: Survivors, row: Row) -> Survivors:
    return survivors.keep(max(survivors.count_weighing(exact.exp2(-value_of(row)[0]) * survivors.total), 1))


def _advance(row: Row, survivors: Survivors, drawn: int) -> Value:
    surprise = saturate((exact.log(survivors.total) - survivors.z[drawn]) * LOG2_E)
    error = saturate(surprise - row["running_goal"])
    return saturate(value_of(row)[0] - saturate(row["running_rate"] * error)), F(1)


RULE = RunningRule(
    fields=(
        Field("mirostat_tau", float | None, None, optional(not_negative)),
        Field("mirostat_eta", float, 0.1, not_negative),
    ),
    in_use=lambda settings: settings.mirostat_tau is not None,
    operands=operands(
        first=lambda settings: 2 * min(settings.mirostat_tau or 0, 1e29),
        second=lambda _: 1,
        goal=lambda settings: min(settings.mirostat_tau or 0, 1e29),
        rate=lambda settings: settings.mirostat_eta,
    ),
    stage=Stage(
        "mirostat_tau",
        _keep,
        (Step(asks=Ask.MASS), Step("mirostat_end", Ask.CUT)),
        keeps_most=True,  # after a run of likely tokens
        rare=True,
    ),
    advance=_advance,
)
