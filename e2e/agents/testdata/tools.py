import asyncio
import os
import re
import subprocess

import httpx2
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

EDGE = os.environ["E2B_API_URL"]


async def use(transport):
    async with transport as streams, ClientSession(*streams[:2]) as client:
        await client.initialize()
        assert all(len(tool.description) > 40 for tool in (await client.list_tools()).tools)

        async def call(tool, fails=False, **arguments):
            result = await client.call_tool(tool, arguments)
            assert bool(result.is_error) == fails, result
            return result.content[0].text

        box = await call("create")
        await call("write", session=box, path="work/index.html", content="kept")
        assert await call("run", session=box, command="rm -r work; echo gone >&2; exit 2") == "exit code 2\ngone\n"
        assert "no such file" in await call("read", fails=True, session=box, path="work/index.html")

        long = await call("run", session=box, command="seq 100000")
        assert len(long) < 20_000 and long.endswith("100000\n")
        saved = re.search(r"are in (\S+):", long)[1]
        first = await call("read", session=box, path=saved)
        last_line, offset = re.search(r"(\d+)\n\n.*offset (\d+)", first).groups()
        assert (await call("read", session=box, path=saved, offset=int(offset))).startswith(f"{int(last_line) + 1}\n")

        assert "not text" in await call("read", fails=True, session=box, path="/bin/ls")
        assert (await call("undo", session=box)).startswith("Took back: 'rm -r work")
        await call("run", session=box, command="python3 -m http.server 8000", cwd="work", background=True)
        await call("run", session=box, command="until curl -s localhost:8000; do sleep 0.1; done")
        fork = await call("fork", session=box, snapshot=await call("snapshot", session=box))
        host = (await call("expose_port", session=fork, port=8000)).removeprefix("http://")
        async with httpx2.AsyncClient(timeout=120) as browser:
            assert (await browser.get(EDGE, headers={"Host": host})).text == "kept"
        plain = (await asyncio.to_thread(subprocess.check_output, ["coppice", "create"], text=True)).strip()
        await call("run", session=plain, command="echo kept >first")
        await call("write", session=plain, path="second", content="text")
        assert (await call("undo", session=plain)).startswith("Took back: write second")
        assert await call("read", session=plain, path="first") == "kept\n"
        for session in (box, fork, plain):
            await call("delete", session=session)


async def leave_processes(transport):
    async with transport as streams, ClientSession(*streams[:2]) as client:
        await client.initialize()

        async def call(tool, **arguments):
            return "\n".join(part.text for part in (await client.call_tool(tool, arguments)).content)

        box = await call("create")
        started = await call("run", session=box, command="sleep 1001 & exec > >(tee log); echo started", timeout_seconds=3)
        assert started == "exit code 0\nstarted\n", started
        assert await call("run", session=box, command="sleep 3.5; pgrep -cfx 'sleep 1001'") == "exit code 0\n1\n"

        await call("run", session=box, command="python3 -c 'import time; held = [time.sleep(0.002) or bytes([1]) * 2**20 for _ in range(100_000)]'", background=True)
        async with asyncio.timeout(120):
            while "ran out of memory" not in await call("read", session=box, path="log"):
                await asyncio.sleep(0.2)
        await call("delete", session=box)


async def main():
    await use(stdio_client(StdioServerParameters(command="coppice", args=["mcp"], env=dict(os.environ))))
    async with httpx2.AsyncClient(headers={"Authorization": "Bearer " + os.environ["COPPICE_API_KEY"]}, timeout=120) as http:
        await use(streamable_http_client(EDGE + "/mcp", http_client=http))
        await leave_processes(streamable_http_client(EDGE + "/mcp", http_client=http))
    async with httpx2.AsyncClient() as keyless:
        assert (await keyless.post(EDGE + "/mcp", json={})).status_code == 401
    print("passed")


asyncio.run(main())
