import random

import pytest

from fedmlx.dashboard.trend import trend


def direction(values, metric="loss", highest=False):
    return trend([{metric: value} for value in values], metric, highest).direction


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([2.0, 1.5, 1.2], "early"),
        ([2.0, 1.5, 1.2, 1.0], "improving"),
        ([2.0] * 6, "early"),
        ([2.0] * 30, "stalled"),
        ([None] * 30, "unmeasured"),
        ([0.3 + 2 / (1 + n) for n in range(60)], "improving"),
        ([0.3 + 2 * 0.7**n for n in range(60)], "flat"),
        ([1 + (n - 30) ** 2 / 900 for n in range(60)], "worsening"),
        ([1.0] * 20 + [3.0] * 40, "worsening"),
        ([2.0, 1.0, 50.0, None], "broken"),
        ([2.0, None, 1.5, 1.2, 1.0], "improving"),
    ],
)
def test_a_loss_is_judged_by_its_shape(values, expected):
    assert direction(values) == expected


def test_a_metric_of_which_more_is_better_improves_as_it_rises():
    assert direction([n / 20 for n in range(20)], "accuracy", highest=True) == "improving"


def test_noise_alone_is_seldom_taken_for_a_trend():
    rng = random.Random(0)
    directions = [direction([rng.gauss(1, 0.1) for _ in range(100)]) for _ in range(200)]
    assert directions.count("flat") + directions.count("stalled") > 180


def test_the_training_loss_stands_in_for_a_metric_that_is_not_measured():
    found = trend([{}, *({"train_loss": 1 / n} for n in range(1, 9))], "val_loss", False)
    assert (found.metric, found.direction) == ("train_loss", "improving")
    assert trend([{"epsilon": n} for n in range(9)], "val_loss", False).direction == "unmeasured"
