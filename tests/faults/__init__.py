"""Seeded schedules of faults, on a simulated network and with real processes."""
