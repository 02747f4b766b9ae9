"""The export runtime: the code that runs inside an exported package, copied there as `_kiln`.

A call goes from module.py or the task's function to operation.py, then through dispatch.py to a launcher from
launchers.py. Traced calls and gradients go through operators.py, and unverified calls to reference.py.
"""
