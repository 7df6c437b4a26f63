"""Benchmarks: the suites, the peers, the timer, tables and plots."""
