"""Listing a run's samples, partitioning them into work units, and assigning those to ranks."""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence

import attrs

from wmeval_sdk.contracts.adapter import ModelAdapter
from wmeval_sdk.contracts.job import derive_seed
from wmeval_sdk.contracts.task import Note, Sample, Skip
from wmeval_sdk.errors import UserError, first_few
from wmeval_sdk.recipes.recipe import Recipe
from wmeval_sdk.results.evaluation_data import WorkUnit
from wmeval_sdk.results.result import LIMITED


@attrs.frozen(eq=False)
class SampleListing:
    """The samples to score, with the counts of skipped samples by reason and of notes by text."""

    samples: list[Sample]
    skipped: Counter[str]
    notes: Counter[str]


def list_samples(recipe: Recipe, model: ModelAdapter) -> SampleListing:
    """List the task's samples, and apply the recipe's `limit` as a seeded subset."""
    samples: list[Sample] = []
    skipped: Counter[str] = Counter()
    notes: Counter[str] = Counter()
    for item in recipe.task.samples(recipe.dataset, model):
        if isinstance(item, Skip):
            skipped[item.reason] += 1
        elif isinstance(item, Note):
            notes[item.text] += item.count
        else:
            samples.append(item)
    if not samples:
        root = getattr(recipe.dataset, "root", None)
        location = f" in {root}" if root is not None and not hasattr(root, "__len__") else ""
        reasons = "".join(f"; {reason}: {count}" for reason, count in (skipped + notes).items())
        raise UserError(f"There is nothing to score{location}{reasons}. Check that it is {recipe.dataset.name} data.")
    if len({sample.id for sample in samples}) < len(samples):
        duplicates = [name for name, count in Counter(sample.id for sample in samples).items() if count > 1]
        raise UserError(f"Sample ids must be unique, and these repeat: {first_few(duplicates)}.")
    if recipe.limit is not None and recipe.limit < len(samples):
        seed = recipe.seed if recipe.subset_seed is None else recipe.subset_seed
        subset = set(heapq.nsmallest(recipe.limit, samples, key=lambda sample: derive_seed(seed, sample.id)))
        skipped[LIMITED] = len(samples) - len(subset)
        samples = [sample for sample in samples if sample in subset]
    return SampleListing(samples, skipped, +notes)


def partition_samples(samples: Sequence[Sample], target_size: int, max_size: int) -> list[WorkUnit]:
    """Partition sample indices into work units, which depend on the data and not on the number of ranks.

    Args:
        samples: With those of one episode adjacent.
        target_size: Complete episodes are packed into a work unit up to this many samples.
        max_size: A longer episode is split evenly.
    """
    boundaries, end = [0], 0
    for _, episode_samples in itertools.groupby(samples, key=lambda sample: sample.episode.id):
        start, end = end, end + len(list(episode_samples))
        if end - boundaries[-1] > target_size and start > boundaries[-1]:
            boundaries.append(start)
        if end - start > max_size:
            split_count = -((start - end) // max_size)
            boundaries += [start + (end - start) * index // split_count for index in range(1, split_count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise([*boundaries, end]) if stop > start]


def assign_work_units(costs: Iterable[tuple[int, float]], rank_count: int) -> list[list[int]]:
    """Assign work units, given as (index, cost), in descending cost order to the least-loaded rank."""
    loads = [(0.0, rank) for rank in range(rank_count)]
    assignments: list[list[int]] = [[] for _ in range(rank_count)]
    for index, cost in sorted(costs, key=lambda pair: -pair[1]):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + cost, rank))
        assignments[rank].append(index)
    return [sorted(indices) for indices in assignments]
