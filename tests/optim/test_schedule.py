import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard.config.optimizer import PrecisionConfig
from anyshard.config.progress import Schedule
from anyshard.optim.loss_scale import next_scale, starting_scale
from anyshard.optim.schedule import rates_at
from anyshard.run.length import BatchSizes


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({"style": "constant"}, [0, 5, 10, 10, 10, 10, 10]),
        ({"style": "linear", "warmup_init": 4}, [4, 7, 10, 6, 4, 2, 2]),
        ({"style": "cosine"}, [0, 5, 10, 6, 6 - 8**0.5, 2, 2]),
        ({"style": "inverse-square-root"}, [0, 5, 10, 10 / 3**0.5, 5, 10 / 5**0.5, 2]),
        ({"style": "WSD", "wsd_decay_samples": 40}, [0, 5, 10, 10, 2 + 8 * (2**0.5 - 1), 2, 2]),
        (
            {"style": "WSD", "wsd_decay_samples": 80, "wsd_style": "minus_sqrt"},
            [0, 5, 10, 10 - 32**0.5, 10 - 48**0.5, 2, 2],
        ),
        ({"style": "linear", "varuna_batch_size": 10}, [0, 5, 10, 6, 4, 4, 4]),
    ],
)
def test_learning_rates_worked_out_on_paper(settings, rates):
    schedule = Schedule(10.0, 2.0, warmup_samples=20, decay_samples=100, **settings)
    assert [rates_at(schedule, clock).lr for clock in (0, 10, 20, 60, 80, 100, 120)] == pytest.approx(rates)


def test_weight_decay_and_the_decoupled_rate_follow_their_own_ends():
    decay = {"start_weight_decay": 0.0, "end_weight_decay": 0.4, "weight_decay_style": "linear", "total_samples": 100}
    schedule = Schedule(1.0, decay_samples=100, decoupled_lr=8.0, decoupled_min_lr=4.0, **decay)
    rates = rates_at(schedule, 25)
    assert (rates.lr, rates.decoupled_lr, rates.weight_decay) == pytest.approx((0.75, 7.0, 0.1))
    assert rates_at(schedule, 200).weight_decay == 0.4


def test_the_loss_scale_halves_after_its_hysteresis_and_doubles_after_its_window():
    config = PrecisionConfig(fp16=True, initial_loss_scale=8, min_loss_scale=2, loss_scale_window=2, hysteresis=2)
    state, scales = starting_scale(config, None), []
    for overflowed in (1, 0, 1, 1, 1, 0, 0, 1, 0, 0):
        state = next_scale(config, state, overflowed)
        scales.append(state.scale)
    assert scales == [8, 8, 4, 2, 2, 2, 4, 4, 4, 8]


def test_the_batch_ramps_up_as_in_megatron():
    assert [BatchSizes(8, (2, 2, 12)).at(consumed) for consumed in (0, 2, 4, 8, 12, 14)] == [2, 2, 4, 6, 8, 8]


@given(st.integers(1, 5), st.integers(1, 4), st.integers(0, 4), st.integers(1, 99), st.integers(0, 40))
def test_steps_and_samples_agree_with_walking_the_ramp(start, increment, increments, length, steps):
    sizes, consumed = BatchSizes(start + increment * increments, (start, increment, length)), 0
    for _ in range(steps):
        consumed += sizes.at(consumed)
    assert sizes.samples_after(0, steps) == consumed
    assert sizes.steps_until(0, consumed, finish=False) == sizes.steps_until(0, consumed - 0.5, finish=True) == steps
