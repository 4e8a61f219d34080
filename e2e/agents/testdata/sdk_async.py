import asyncio

from e2b import AsyncSandbox


async def main():
    box = await AsyncSandbox.create(allow_internet_access=False)
    changes, lines = asyncio.Queue(), []
    watch = await box.files.watch_dir("/tmp", on_event=changes.put_nowait)
    await box.commands.run("echo one; touch /tmp/made", on_stdout=lines.append)
    assert lines == ["one\n"] and (await changes.get()).name == "made"
    await watch.stop()

    await asyncio.gather(*(box.files.write(f"many/{n}", str(n)) for n in range(20)))
    assert len(await box.files.list("many")) == 20 and await box.files.read("many/7") == "7"
    sleeper = await box.commands.run("sleep 1000", background=True)
    assert await box.commands.kill(sleeper.pid)
    assert (await box.commands.run("curl -s http://other.test/ || echo failed")).stdout == "failed\n"
    assert await box.kill() and not await box.is_running()
    print("passed")


asyncio.run(main())
