"""Every way to mix neighbours' states, one family a file."""
