"""The task `table`: rows of numbers and categories, which every site must encode alike."""
