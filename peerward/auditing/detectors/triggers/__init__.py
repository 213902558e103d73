"""The search for a trigger in a finished classifier."""
