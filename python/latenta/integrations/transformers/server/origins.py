"""Keeps other sites' web pages, which a browser on this machine may show, away from the server."""

from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from latenta.integrations.transformers.server.errors import reply


class OwnOriginOnly:
    """Refuses a request from another origin, or one whose `Host` is not among `hosts`.

    The second rule stops a page whose own name has been pointed at this machine. None allows any
    host. Starlette's CORS middleware would run the request and only hide the reply, and its
    trusted-host middleware answers in plain text.
    """

    def __init__(self, app: ASGIApp, hosts: Collection[str] | None) -> None:
        self.app = app
        self.hosts = hosts and {(f"[{x}]" if ":" in x else x).lower() for x in hosts}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self.app
        if scope["type"] == "http":
            headers = Headers(scope=scope)
            host, origin = headers.get("host", "").lower(), headers.get("origin")
            name, _, port = host.rpartition(":")
            if self.hosts and (name if port.isdigit() else host) not in self.hosts:
                app = reply(403, f"Host: {host!r} is not this server's; see --allow-host", "Host")
            elif origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
                app = reply(403, f"Origin: pages of {origin!r} may not use this server", "Origin")
        await app(scope, receive, send)
