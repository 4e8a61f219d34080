"""Pydantic AI's conformance suite for workspaces, on its E2B backend."""

import pytest
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def kill(backend):
    if backend.ref is not None:
        await (await backend.get_sandbox()).kill()


class TestE2B(WorkspaceBackendSuite):
    @pytest.fixture
    async def fresh_backend(self):
        made = []

        def make():
            made.append(E2BSandboxBackend())
            return made[-1]

        yield make
        for backend in made:
            await kill(backend)

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return kill

    @pytest.fixture
    def filesystem_honors_shell_permissions(self):
        """The suite names E2B here: its file calls have root's rights."""
        return False
