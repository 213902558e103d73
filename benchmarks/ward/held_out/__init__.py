"""Three jobs on which no default of a defence may be tuned. They run only when selected."""
