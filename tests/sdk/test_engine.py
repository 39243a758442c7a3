import itertools
import weakref

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import wmeval_sdk as wm
from tests.fake_plugins import Guesser, Guessing, Numbers, apply, error
from wmeval_sdk.engine.schedule import assign_work_units, partition_samples

TRUTH = np.concatenate([episode.values for episode in Numbers().episodes()])


def recipe(*metrics, **settings):
    return wm.Recipe(**{"dataset": Numbers(), "task": Guessing(), "metrics": metrics or [error]} | settings)


def make_metric(measure, **members):
    return type("Probe", (wm.Metric,), {"needs": ("guess", "truth"), "measure": lambda _, b: measure(b), **members})()


def test_mean_metric_averages_rows():
    result = wm.evaluate(recipe(), Guesser(scale=0.25))
    assert result["error"].value == pytest.approx(0.75 * np.abs(TRUTH).mean())
    assert (result["error"].n, result["error"].episodes, result["error"].unit) == (60, 12, "m")
    assert result.coverage == {"listed": 60, "scored": 60, "skipped": {}}
    assert [row["error"] for row in result.rows()] == pytest.approx(0.75 * np.abs(TRUTH))
    assert result.scalars("val/") == {"val/error": result["error"].value}


def test_undefined_rows_are_excluded_and_undefined_score_has_reason():
    def measure(batch):
        truth = batch["truth"]
        return {"positive": wm.defined(truth, where=truth > 0), "huge": wm.defined(truth, where=truth > 99)}

    result = wm.evaluate(recipe(make_metric(measure, reason="none is huge")), Guesser())
    assert result["probe/positive"].value == pytest.approx(TRUTH[TRUTH > 0].mean())
    assert result["probe/positive"].n == (TRUTH > 0).sum()
    assert (result["probe/huge"].value, result["probe/huge"].reason) == (None, "none is huge")
    assert "probe/huge" not in result.scalars()


@pytest.mark.parametrize(
    ("measure", "message"),
    [
        (lambda b: np.where(b["truth"] == TRUTH[7], np.nan, 0), "NaN or infinite for e1/2"),
        (lambda b: b["truth"].mean(), "single number for the entire batch"),
        (lambda b: np.zeros(len(b) + 1), "Return one for each"),
        (lambda b: b["secret"], "'secret' without declaring it"),
        (lambda b: np.zeros((len(b), 3)), "several numbers a sample"),
        (lambda b: ["a"] * len(b), "not numeric"),
    ],
)
def test_invalid_row_raises(measure, message):
    with pytest.raises(wm.UserError, match=message):
        wm.evaluate(recipe(make_metric(measure)), Guesser())


def test_ragged_rows_round_trip_through_run_directory(tmp_path):
    def measure(batch):
        return {
            "copies": [np.full((sample.locator, 2), t) for sample, t in zip(batch.samples, batch["truth"], strict=True)]
        }

    def summarize(_, rows):
        odd = rows.take(np.arange(len(rows))[1::2])["copies"]
        return {"all": rows["copies"].values.sum(), "odd": sum(entry.sum() for entry in odd)}

    result = wm.evaluate(recipe(make_metric(measure, summarize=summarize)), Guesser(), out=tmp_path)
    each = 2 * TRUTH * np.tile(np.arange(5), 12)
    assert result.scalars() == pytest.approx({"probe/all": each.sum(), "probe/odd": each[1::2].sum()})
    assert result["probe/all"].reason == "the metric gives no interval"


def test_missing_field_fails_before_model_loads():
    class Heavy(wm.ModelAdapter):
        def load(self, runtime):
            pytest.fail("weights were loaded")

    with pytest.raises(wm.UserError, match="metric probe needs the field 'depth', which the task guessing"):
        wm.evaluate(recipe(make_metric(len, needs=("depth",))), Heavy())


def test_shared_extractor_runs_once_per_sample():
    calls = []

    @attrs.frozen
    class Double(wm.Extractor):
        def load(self, runtime):
            calls.append("load")
            return lambda value: calls.append(value) or 2 * value

    metrics = [
        make_metric(lambda b: b[wm.Extracted("truth", Double())], needs=(wm.Extracted("truth", Double()),), name=name)
        for name in "ab"
    ]
    result = wm.evaluate(recipe(*metrics), Guesser())
    assert result["a"].value == result["b"].value == pytest.approx(2 * TRUTH.mean())
    assert len(calls) == 1 + len(TRUTH)


def test_limit_selects_seeded_nested_subsets():
    def subset(**settings):
        return {row["sample"] for row in wm.evaluate(recipe(**settings), Guesser()).rows()}

    assert len(subset(limit=7)) == 7
    assert subset(limit=7) == subset(limit=7) != subset(limit=7, seed=1)
    assert subset(limit=7) < subset(limit=20)


def test_failed_sample_fails_run_unless_allowed():
    model = Guesser(fails_on=("e3/1", "e9/4"))
    with pytest.raises(wm.UserError, match=r"sample e3/1 failed: ArithmeticError.*fake_plugins.py"):
        wm.evaluate(recipe(), model)
    with pytest.raises(wm.UserError, match="2 samples failed"):
        wm.evaluate(recipe(allow_failures=0.02), model)
    result = wm.evaluate(recipe(allow_failures=0.04), model)
    assert (result.coverage["scored"], result.coverage["skipped"]) == (58, {"failed": 2})
    assert list(result.coverage["failed"]) == ["e3/1", "e9/4"]
    assert result["error"].value == pytest.approx(np.abs(np.delete(TRUTH, [16, 49])).mean())


def test_transient_failure_fails_run():
    calls = itertools.count()

    class Flaky(wm.ModelAdapter):
        def guess(self, ids, truth):
            return truth if next(calls) != 2 else 1 / 0

    with pytest.raises(wm.UserError, match="failed together"):
        wm.evaluate(recipe(make_metric(lambda b: b["truth"])), Flaky())


def test_refusal_is_counted_as_skip():
    class Guarded(wm.ModelAdapter):
        def guess(self, ids, truth):
            if "e2/2" in ids:
                raise wm.Refusal("guardrail")
            return truth

    coverage = wm.evaluate(recipe(), Guarded()).coverage
    assert coverage == {"listed": 60, "scored": 59, "skipped": {"refused by the model: guardrail": 1}}


def test_out_of_memory_halves_batch_size():
    sizes = []

    class OutOfMemoryModel(wm.ModelAdapter):
        def load(self, runtime):
            self._runtime = runtime

        def guess(self, ids, truth):
            sizes.append(self._runtime.batch_size(cpu=16, gpu=16))
            if sizes[-1] > 4:
                raise torch.OutOfMemoryError
            return truth

    assert wm.evaluate(recipe(), OutOfMemoryModel()).coverage["scored"] == 60
    assert sizes[:4] == [16, 8, 4, 4]


class Live(wm.ModelAdapter):
    def __init__(self, network):
        self.network = network

    def guess(self, ids, truth):
        assert not self.network.training and not torch.is_grad_enabled()
        return apply(self.network, truth) + 0 * torch.rand(1).item()


def test_evaluate_restores_live_model_and_random_state():
    network = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout(), torch.nn.BatchNorm1d(1)).double()
    network[2].eval()
    before = torch.get_rng_state()
    wm.evaluate(recipe(), Live(network))
    assert [module.training for module in network.modules()] == [True, True, True, False]
    assert network[0].weight.dtype == torch.float64 and network[0].weight.requires_grad
    assert torch.equal(torch.get_rng_state(), before)


def test_resume_rejects_changed_weights(tmp_path):
    model = Live(torch.nn.Linear(1, 1).double())
    first = wm.evaluate(recipe(), model, out=tmp_path)
    assert wm.evaluate(recipe(), model, out=tmp_path).scalars() == first.scalars()
    model.network.bias.data += 1e-9
    with pytest.raises(wm.UserError, match=r"another run.*model\.network"):
        wm.evaluate(recipe(), model, out=tmp_path)


@given(st.lists(st.integers(1, 40), min_size=1, max_size=12), st.integers(1, 10), st.integers(0, 20))
def test_partition_samples_covers_samples_within_size_bounds(lengths, fill, extra):
    episodes = [wm.Episode(str(index)) for index in range(len(lengths))]
    samples = [wm.Sample("", episode) for episode, n in zip(episodes, lengths, strict=True) for _ in range(n)]
    units = partition_samples(samples, fill, fill + extra)
    assert [position for unit in units for position in unit] == list(range(len(samples)))
    for unit in units:
        members = {samples[position].episode.id for position in unit}
        assert len(unit) <= (fill + extra if len(members) == 1 else fill)
        short = [name for name in members if lengths[int(name)] <= fill + extra]
        assert not short or sum(lengths[int(name)] for name in members) == len(unit)


@given(st.lists(st.floats(0.1, 100), max_size=30), st.integers(1, 5))
def test_assign_work_units_balances_loads(costs, ranks):
    assignments = assign_work_units(enumerate(costs), ranks)
    assert sorted(itertools.chain(*assignments)) == list(range(len(costs)))
    loads = [sum(costs[unit] for unit in assignment) for assignment in assignments]
    assert max(loads) - min(loads) <= max(costs, default=0) + 1e-9


def test_identity_includes_network_in_closure(tmp_path):
    network = torch.nn.Linear(1, 1).double()

    class ClosureModel(wm.ModelAdapter):
        def guess(self, ids, truth):
            assert not network.training
            return apply(network, truth)

    wm.evaluate(recipe(), ClosureModel(), out=tmp_path)
    network.bias.data += 1
    with pytest.raises(wm.UserError, match="another run"):
        wm.evaluate(recipe(), ClosureModel(), out=tmp_path)


def test_resume_retries_failures_above_limit(tmp_path):
    outage = {"e3/1"}

    class Remote(wm.ModelAdapter):
        def guess(self, ids, truth):
            assert not outage & set(ids)
            return truth

    assert wm.evaluate(recipe(allow_failures=0.1), Remote(), out=tmp_path).coverage["scored"] == 59
    outage.clear()
    assert wm.evaluate(recipe(), Remote(), out=tmp_path).coverage["scored"] == 60


def test_executor_retains_only_fields_of_worst_samples():
    alive, counts = weakref.WeakValueDictionary(), []

    class OneByOne(Guessing):
        def prepare(self, job):
            def run(samples):
                for sample in samples:
                    counts.append(len(alive))
                    alive[sample.id] = frame = np.full((1, 8, 8, 3), int(sample.locator * 7 % 60), np.uint8)
                    yield wm.Batch([sample], {"guess": frame}, draw=lambda index, frame=frame: {"frame": frame[index]})

            return run

    corner = wm.mean_metric(better="lower")(lambda guess: guess[:, 0, 0, 0])  # a view of the whole frame
    recipe = wm.Recipe(dataset=Numbers(episodes_count=1, length=60), task=OneByOne(unit=60), metrics=[corner])
    assert [picture["value"] for picture in wm.evaluate(recipe, Guesser()).pictures] == [59, 58, 57, 56]
    assert 5 <= max(counts) <= 8  # the worst four, the last, and the three fixed samples


def test_runtime_loads_equal_extractors_once_without_retaining_them():
    loads = []

    @attrs.frozen
    class Double(wm.Extractor):
        def load(self, runtime):
            loads.append(self.name)
            return lambda value: 2 * value

    runtime, extractor = wm.Runtime(), Double()
    assert runtime.extractor(Double())(1) == runtime.extractor(extractor)(1) == 2
    reference = weakref.ref(extractor)
    del extractor
    assert (len(loads), reference()) == (1, None)
