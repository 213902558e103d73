"""The active-auditing paper's defence, with its probes and its bandit."""
