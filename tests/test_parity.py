"""The cases of `gpusample check`, one test each."""

from functools import cache

import pytest

from gpusample import parity
from gpusample.parity.compare import golden_tokens


@cache
def reference(name):
    return parity.run(parity.CASES[name], "cpu")


@pytest.mark.parametrize("name", parity.CASES)
def test_case(name, target):
    records = reference(name)
    if target["backend"] != "cpu":
        records = parity.run(parity.CASES[name], **target)
        if difference := parity.first_difference(records, reference(name)):
            pytest.fail(str(difference), pytrace=False)
    if difference := parity.golden_difference(name, records):
        pytest.fail(str(difference), pytrace=False)


def test_every_case_and_no_other_has_golden_tokens():
    assert list(golden_tokens()) == list(parity.CASES), "run python -m gpusample.parity"
