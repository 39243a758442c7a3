"""The contract check for datasets."""

from collections import Counter
from typing import Any

from wmeval_sdk.contracts.dataset import Episode
from wmeval_sdk.errors import UserError, first_few, format_setting
from wmeval_sdk.registry import build
from wmeval_sdk.storage.digests import digest
from wmeval_sdk.testing.example_runner import NotChecked


def check_dataset(dataset: Any) -> None:
    """Check a dataset on its data.

    It must list the same episodes each time, with unique ids that do not contain the root, string tags, and content
    that passes `Episode.validate`.

    Args:
        dataset: A dataset with its `root` set, its class, a registered name or `FILE.py:OBJECT`.

    Raises:
        UserError: If the dataset violates its contract. The message gives the remedy.
        NotChecked: If its `root` is None.
    """
    dataset = build.dataset(dataset)
    if dataset.options().get("root", "") is None:
        raise NotChecked(f"it needs its data. Pass {format_setting('data', 'PATH')}.")
    episodes = list(dataset.episodes())
    if not episodes or not all(isinstance(episode, Episode) for episode in episodes):
        raise UserError("`episodes` must yield at least one wm.Episode, and nothing else. Check its root and its code.")
    ids = [episode.id for episode in episodes]
    texts = (text for episode in episodes for text in (episode.id, *episode.tags, *episode.tags.values()))
    if not all(isinstance(text, str) and text for text in texts):
        raise UserError("Ids, tags and the values of tags must be non-empty strings.")
    if duplicates := [name for name, count in Counter(ids).items() if count > 1]:
        raise UserError(f"These ids repeat: {first_few(duplicates)}. Make each unique, for example with its directory.")
    root = str(dataset.options().get("root") or "")
    if root.startswith("/") and any(root in name for name in ids):
        raise UserError(f"The id {ids[0]} changes when the data moves. Make it relative to the root.")
    second_listing = list(dataset.episodes())
    if [episode.id for episode in second_listing] != ids or digest(second_listing) != digest(episodes):
        raise UserError("Two listings differ. Sort the episodes, and derive their ids deterministically from the data.")
    for episode in episodes:
        episode.validate()
