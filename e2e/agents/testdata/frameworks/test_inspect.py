"""Inspect's self-check for sandboxes, on its E2B provider."""

import pytest
from inspect_ai.util._sandbox.self_check import *
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment

# The provider's own tests expect these to fail on E2B. They also excuse three checks of timeouts, which pass here.
FAIL_ON_E2B = {
    "test_read_file_not_allowed": "file calls have root's rights",
    "test_write_text_file_without_permissions": "file calls have root's rights",
    "test_write_binary_file_without_permissions": "file calls have root's rights",
    "test_exec_permission_error": "the provider does not turn exit code 126 into an exception",
    "test_exec_timeout_not_raised_on_fast_signal_death": "E2B's exit code after a signal is -1",
    "test_exec_as_nonexistent_user": "the provider does not catch E2B's error for an unknown user",
    "test_exec_large_command": "the provider passes the command as one argument, which Linux limits",
}
# The provider's file methods do not take the argument `user`.
CANNOT_RUN = {"test_read_file_as_user", "test_write_file_as_user"}

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[None, "Dockerfile"])
async def sandbox_env(request, tmp_path):
    if reason := FAIL_ON_E2B.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    if request.node.originalname in CANNOT_RUN:
        request.applymarker(pytest.mark.xfail(raises=TypeError, strict=True))
    config = request.param and str(tmp_path / request.param)
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nWORKDIR /work\n")
    await E2BSandboxEnvironment.task_init("self-check", config)
    environments = await E2BSandboxEnvironment.sample_init("self-check", config, {})
    yield environments["default"]
    await E2BSandboxEnvironment.sample_cleanup("self-check", config, environments, False)
