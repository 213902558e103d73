"""Python runs this at the start of every process that has this folder on its PYTHONPATH.

torch and transformers make a million objects that live to the end. Searching them for garbage, as
they load and again at exit, takes a third of the time of the tests' many short processes.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
