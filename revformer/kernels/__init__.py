"""Everything that is compiled, with a folder for each operation.

In a folder, `__init__.py` is the operation and picks one of its forms: `plain.py` in PyTorch,
`cpu.py` with `cpu.cpp`, or `gpu.py` in Triton. `spec.py` has the naive twin that they must match.

Some operations take rows that hold several documents. Their argument `starts` is [batch, length] in
int32, and has for each token the place in its row at which its document starts.
"""
