"""Looking at a dashboard over HTTP."""

import http.client
import json
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from fedmlx.dashboard import access, advice, server


def get(url, method="GET", **headers):
    """The path goes out exactly as it is written."""
    parts = urlsplit(url)
    with closing(http.client.HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request(method, url.partition(parts.netloc)[2], headers=headers)
        response = connection.getresponse()
        response.body = response.read()
        response.text = response.body.decode(errors="replace")
        return response


def content(url, query=""):
    response = get(f"{url}page.json?{query}")
    assert response.status == 200, response.text
    return json.loads(response.body)


@contextmanager
def serving(state, token_file=None):
    endpoint = access.listen("127.0.0.1:0", token_file, "--listen", "--token-file")
    with server.in_thread(state, endpoint, advice.Commands(Path("my run"))):
        yield endpoint.url
