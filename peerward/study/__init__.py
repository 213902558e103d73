"""What sites do together: members, keys, statuses, shared scores and the resulting model."""
