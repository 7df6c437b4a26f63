"""The parts of `python -m cutegemm.bench.calibrate`."""
