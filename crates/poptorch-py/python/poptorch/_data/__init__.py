"""Data loading: batches of the size that one call takes, prepared ahead of it if asked."""
