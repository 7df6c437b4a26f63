from tests.integration.backend.conftest import (  # noqa: F401
    device,
    fresh_compiler,
    log,
    on_cpu,
)
