"""The add-on of the mitmproxy baseline: it sets one header on every request."""

import os

from mitmproxy import ctx, http

AUTHORIZATION = "Bearer " + os.environ["TOKEN"]


def running() -> None:
    """Tells the benchmark which port was free."""
    host, port = ctx.master.addons.get("proxyserver").listen_addrs()[0]
    print(f"{host}:{port}", flush=True)


def request(flow: http.HTTPFlow) -> None:
    flow.request.headers["Authorization"] = AUTHORIZATION
