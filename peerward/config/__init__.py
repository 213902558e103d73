"""Experiment, sweep and site files, read into checked settings."""
