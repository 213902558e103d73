"""Backdoors and Byzantine attacks, for measuring defences."""
