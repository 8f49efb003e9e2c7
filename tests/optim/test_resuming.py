"""State dicts that release 2bfe8eb saved on the groups of its `pwd_groups`."""

import io

import pytest
import torch
from torch import nn

from regdeep_native import optim

from .resumed import FILE, PERIOD, RUNS, STEPS, by_name, program, train

pytestmark = pytest.mark.once
WITH_CLOCK = [run for run in RUNS if run[1] != "bare"]


def stored(*run):
    return torch.load(FILE, weights_only=True)[run]


def corrected(expected, model, optimizer):
    """The release's state and rates, with today's βs."""
    fresh = by_name(model, optimizer)
    return {name: {**values, "beta": fresh[name]["beta"]} for name, values in expected.items()}


@pytest.mark.parametrize(("kind", "name"), WITH_CLOCK)
def test_the_same_program_resumes(kind, name):
    state, rates, former = stored(kind, name)
    model, _, optimizer, schedule = program(kind, name)
    expected = corrected(former, model, optimizer)
    assert expected != former
    optimizer.load_state_dict(state)
    schedule.load_state_dict(rates)
    assert by_name(model, optimizer) == expected
    assert optimizer.pwd_step == STEPS
    assert str(state) == str(stored(kind, name)[0])

    train(model, optimizer, schedule, 1)
    for key, values in by_name(model, optimizer).items():
        assert values["lr"] == pytest.approx(0.9 * former[key]["lr"])
    file = io.BytesIO()
    torch.save((optimizer.state_dict(), schedule.state_dict()), file)
    state, rates = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    again, _, resumed, its_schedule = program(kind, name)
    resumed.load_state_dict(state)
    its_schedule.load_state_dict(rates)
    assert by_name(again, resumed) == by_name(model, optimizer)
    assert its_schedule.state_dict() == schedule.state_dict()


def test_the_runs_have_fewer_groups_more_groups_and_groups_of_the_same_sizes():
    def sizes(kind):
        pair = stored(kind, "sgd")[0]["param_groups"], program(kind, "sgd")[1]
        return [[len(group["params"]) for group in groups] for groups in pair]

    assert len(sizes("norm")[0]) > len(sizes("norm")[1])
    assert len(sizes("more groups")[0]) < len(sizes("more groups")[1])
    assert sizes("same sizes")[0] == sizes("same sizes")[1]


@pytest.mark.parametrize("inner", [False, True])
def test_the_next_decay_comes_on_time_and_keeps_the_labels(inner):
    state, _, former = stored("norm", "wrapped")
    model, _, optimizer, _ = program("norm", "wrapped")
    expected = corrected(former, model, optimizer)
    (optimizer.optimizer if inner else optimizer).load_state_dict(state)
    assert by_name(model, optimizer) == expected
    model.norm.running_mean.fill_(1)
    for mean in (1, 0.5):
        optimizer.step()
        assert model.norm.running_mean.tolist() == [mean] * 2


def test_a_scheduler_may_load_first_or_not_at_all():
    state, rates, _ = stored("more groups", "sgd")
    for loads, steps in ((True, STEPS + 1), (False, 1)):
        model, _, optimizer, schedule = program("more groups", "sgd")
        if loads:
            schedule.load_state_dict(rates)
        optimizer.load_state_dict(state)
        train(model, optimizer, schedule, 1)
        assert schedule.get_last_lr() == pytest.approx(
            [0.1 * 0.9**steps] * len(optimizer.param_groups)
        )
        assert not any(map(callable, schedule.state_dict().values()))


def test_a_bare_torch_optimizer_loads_what_the_groups_migrate():
    state, rates, former = stored("norm", "bare")
    model, groups, optimizer, schedule = program("norm", "bare")
    expected = corrected(former, model, optimizer)
    state, rates = groups.migrated(state, rates)
    optimizer.load_state_dict(state)
    schedule.load_state_dict(rates)
    assert by_name(model, optimizer) == expected
    train(model, optimizer, schedule, 1)
    assert groups.migrated(state)[0] is state


@pytest.mark.parametrize("name", ["sgd", "adamw", "wrapped", "anchored"])
@pytest.mark.parametrize(("kind", "width"), [("norm", 3), ("skip", 2)])
def test_another_model_is_refused(name, kind, width):
    model, _, optimizer, schedule = program(kind, name, width)
    train(model, optimizer, schedule, 1)
    before = by_name(model, optimizer), str(optimizer.state_dict()), dict(vars(schedule))
    with pytest.raises(ValueError, match="state dict"):
        optimizer.load_state_dict(stored("norm", name)[0])
    assert (by_name(model, optimizer), str(optimizer.state_dict()), vars(schedule)) == before


def test_a_changed_beta_is_kept_and_rates_that_cannot_be_are_reported():
    state = stored("norm", "sgd")[0]
    state["param_groups"][0]["pwd_beta"] = 0.75
    state["param_groups"][2]["lr"] = 7.0
    optimizer = program("norm", "sgd")[2]
    with pytest.warns(UserWarning, match="rate of its new group"):
        optimizer.load_state_dict(state)
    assert [group["pwd_beta"] for group in optimizer.param_groups] == [0.75, 1, 0.25]


def test_finding_the_former_groups_leaves_the_model_alone():
    class Counting(nn.Sequential):
        def forward(self, x):
            if self.training:
                self.calls += 1
                self[0].seen = x + torch.rand(1)
            return super().forward(x)

    model = Counting(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    model.register_buffer("calls", torch.zeros(()))
    random = torch.get_rng_state()
    optim.pwd_groups(model, {"0": 0.5}, PERIOD)
    assert model.calls == 0
    assert not hasattr(model[0], "seen")
    assert torch.equal(random, torch.get_rng_state())
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.ones(2, 2)))
