"""Runs the op tests that coremltools installs against this runtime. It needs pytest.

Start it with `python -m coreml_run.conformance`.
"""
