"""The task `table`."""
