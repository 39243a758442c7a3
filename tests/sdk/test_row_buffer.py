import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wmeval_sdk as wm
from tests import fake_plugins
from wmeval_sdk.contracts.rows import concatenate
from wmeval_sdk.results import row_buffer
from wmeval_sdk.storage import Spool

chunk_shapes = st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2), st.sampled_from(["f4", "i8", "?"])), min_size=1)


@given(chunk_shapes)
def test_row_buffer_concatenates_its_chunks(shapes):
    random, buffer, chunks = np.random.default_rng(0), row_buffer.RowBuffer(), []
    for count, width, dtype in shapes:
        lengths, samples = random.integers(3, size=count), random.integers(99, size=count)
        columns = {
            "curve": random.integers(9, size=(width, count)).astype(dtype).T,
            "ragged": wm.Ragged(random.normal(size=(lengths.sum(), 2)), lengths),
        }
        chunks.append(wm.Rows(columns, samples, samples, np.full(count, "p" * width)))
        buffer.append(chunks[-1])
    merged = buffer.to_rows()
    np.testing.assert_array_equal(merged["curve"], concatenate([rows["curve"] for rows in chunks]), strict=True)
    assert [entry.tolist() for entry in merged["ragged"]] == [e.tolist() for rows in chunks for e in rows["ragged"]]
    assert merged.samples.tolist() == [sample for rows in chunks for sample in rows.samples]
    assert merged.parts.tolist() == [part for rows in chunks for part in rows.parts]


@pytest.mark.parametrize("is_across_parts", [False, True])
def test_summarize_cannot_modify_run_rows(is_across_parts):
    class MutatesRows(wm.Metric):
        needs = ("truth",)
        across_parts = is_across_parts

        def measure(self, batch):
            return np.ones(len(batch))

        def summarize(self, rows):
            if rows[""].flags.writeable:
                rows[""][:] = 0
            return {"": 0}

    result = wm.evaluate(wm.recipe(fake_plugins.guessing(), metrics=[MutatesRows()]), "guesser")
    assert {row["mutates_rows"] for row in result.rows()} == {1}


@pytest.mark.parametrize("unit", [1, 25])
def test_spooling_metric_reads_ragged_values_from_disk(tmp_path, unit):
    class Positives(wm.Metric):
        needs = ("truth",)
        across_parts = spools = True

        def measure(self, batch):
            return [np.full((2, 3), truth) if truth > 0 else np.zeros((0, 0)) for truth in batch["truth"]]

        def summarize(self, rows):
            values = rows[""].values
            return {"sum": values[:].sum(), "empty": (rows[""].lengths == 0).sum(), "disk": isinstance(values, Spool)}

    recipe = wm.Recipe(dataset=fake_plugins.Numbers(), task=fake_plugins.Guessing(unit=unit), metrics=[Positives()])
    truth = np.concatenate([episode.values for episode in recipe.dataset.episodes()])
    result = wm.evaluate(recipe, "guesser", out=tmp_path)
    assert [score.value for score in result.values()] == pytest.approx([6 * truth[truth > 0].sum(), sum(truth <= 0), 1])
    assert all(isinstance(row["positives"], np.ndarray) for row in result.rows())
