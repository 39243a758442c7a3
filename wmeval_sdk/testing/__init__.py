"""The contract checks of `wmeval check`, for use in a plugin's tests."""

from wmeval_sdk.testing.adapters import check_adapter
from wmeval_sdk.testing.datasets import check_dataset
from wmeval_sdk.testing.example_runner import NotChecked
from wmeval_sdk.testing.metrics import check_metric

__all__ = ["NotChecked", "check_adapter", "check_dataset", "check_metric"]
