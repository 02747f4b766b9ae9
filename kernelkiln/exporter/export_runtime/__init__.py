"""The export runtime: the code that runs inside an exported package, copied there as `_kiln`.

A call goes from module.py or the task's function to operation.py, then through dispatch.py to a launcher from
launchers.py. Traced calls and gradients go through operators.py, and unverified calls to reference.py.

That is the path of a pure function of flat, dense arguments. Any other task is a structured operation, and its calls go
through the files named structured_*.py, which build on those.
"""
