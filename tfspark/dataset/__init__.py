"""``TFDataset``."""

from tfspark.dataset.tf_dataset import TFDataset, distributed, with_doubles

__all__ = ["TFDataset", "distributed", "with_doubles"]
