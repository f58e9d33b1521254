"""Records, blocks and batches."""
