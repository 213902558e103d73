"""Jobs as users bring them: a model, its data, a recipe, and a backdoor of poisoned rows."""
