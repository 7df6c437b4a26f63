"""`cutegemm bench rows` and `loss`: their suites, contenders, measurement and results."""
