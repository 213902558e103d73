"""What every other part uses: states, events, errors, settings, seeds and files."""
