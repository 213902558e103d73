"""The run folder: checkpoints, logs, the summary, exports and the report."""
