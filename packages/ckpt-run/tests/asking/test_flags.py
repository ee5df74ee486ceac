"""Options as a Python program passes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import numpy as np
import pytest

from ckpt_run.asking.common import MaxKl
from ckpt_run.asking.flags import Flag, Flags, Request
from ckpt_run.asking.recording import recorded_command
from manifest_common import UsageError


@dataclass(frozen=True)
class Sizes(Flags):
    count: Annotated[int, Flag("How many.", least=1)] = 1
    layers: Annotated[Sequence[int], Flag("Which.", public=True)] = ()
    heat: Annotated[float, Flag("How hot.")] = 0.0


@dataclass(frozen=True)
class Job(Request):
    command = ("tool", "job")

    sizes: Sizes = field(default_factory=Sizes)
    max_kl: MaxKl = None


def test_none_is_a_groups_defaults():
    assert Job(None) == Job()


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: Job(Sizes(count=np.int64(3))), "--count 3"),
        (lambda: Job(Sizes(count=350e6)), "--count 350000000"),
        (lambda: Job(Sizes(layers=np.array([0, 2]))), "--layers 0 --layers 2"),
        (lambda: Job(max_kl=np.float32(0.5)), "--max-kl 0.5"),
        (lambda: Job(max_kl=math.inf), "--max-kl inf"),
    ],
)
def test_a_programs_numbers_are_recorded_as_a_shell_gives_them(job, words):
    assert " ".join(recorded_command(job(), [])) == f"tool job {words}"


@pytest.mark.parametrize(
    "given", [{"count": 2.5}, {"count": 0}, {"count": "2"}, {"heat": math.inf}, {"heat": math.nan}]
)
def test_a_value_that_its_flag_rules_out_is_refused(given):
    with pytest.raises(UsageError, match=f"--{next(iter(given))} must be"):
        Sizes(**given)
