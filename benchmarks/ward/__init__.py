"""`ward` beside `mean` and `oracle` on many models, with and without attackers, in one table.

A row is one setting, and a cell is a row under one rule at one seed. `rows` lists the rows,
`cells` runs a cell, `table` writes the results, and `recordings` replays stored states.
"""
