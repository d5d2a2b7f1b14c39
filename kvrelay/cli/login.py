"""How the commands that call an HTTP server log in to it: with an API key, or a password in the URL."""

import base64
import re
from urllib.parse import unquote_to_bytes

from kvrelay_core.errors import SetupError


def split_login(url: str) -> tuple[str, str]:
    """The URL without its `user:password`, so that it is safe to show, and that part."""
    match = re.match(r"(?:\w+://)?(([^/]*)@)", url)
    return (url[: match.start(1)] + url[match.end() :], match[2]) if match else (url, "")


def authorization(login: str, api_key: str | None) -> dict[str, str]:
    """The header to send, if any."""
    if login and api_key:
        raise SetupError("give either a login in the URL or an API key, not both")
    if login:
        pair = unquote_to_bytes(login if ":" in login else f"{login}:")
        return {"Authorization": f"Basic {base64.b64encode(pair).decode()}"}
    return {"Authorization": f"Bearer {api_key}"} if api_key else {}
