"""etcd as the place where hosts meet, through the JSON gateway of its v3 API.

Torch's own etcd backends need the v2 API, which etcd turned off in 3.4 and dropped in 3.6.
"""

import base64
import http.client
import json
import os
import re
import ssl
from collections import deque
from collections.abc import Sequence
from typing import Any

from torch.distributed.elastic.rendezvous import RendezvousConnectionError

from anyshard.config.launch import Endpoint
from anyshard.errors import InputError

_MOST_OPERATIONS = 128
"""In one transaction, under etcd's defaults."""


class EtcdStore:
    """Talks to one member, and moves on to the next when that one fails."""

    def __init__(self, endpoints: Sequence[Endpoint], timeout: float) -> None:
        tls = _tls_context() if any(endpoint.tls for endpoint in endpoints) else None
        self._members: deque[http.client.HTTPConnection] = deque(
            http.client.HTTPSConnection(host, port, timeout=timeout, context=tls)
            if secure
            else http.client.HTTPConnection(host, port, timeout=timeout)
            for host, port, secure in endpoints
        )

    def read(self, keys: Sequence[str]) -> list[bytes]:
        values = []
        for start in range(0, len(keys), _MOST_OPERATIONS):
            ranges = [{"request_range": {"key": _encode(key.encode())}} for key in keys[start:][:_MOST_OPERATIONS]]
            for response in self._transact({"success": ranges})["responses"]:
                values.append(base64.b64decode(response["response_range"].get("kvs", [{}])[0].get("value", "")))
        return values

    def swap(self, key: str, expected: bytes, value: bytes) -> bool:
        name = _encode(key.encode())
        holds = (
            {"target": "VALUE", "value": _encode(expected)} if expected else {"target": "CREATE", "create_revision": 0}
        )
        put = {"request_put": {"key": name, "value": _encode(value)}}
        return bool(self._transact({"compare": [{"key": name, **holds}], "success": [put]}).get("succeeded"))

    def _transact(self, request: dict[str, Any]) -> Any:
        member = self._members[0]
        try:
            member.request("POST", "/v3/kv/txn", json.dumps(request))
            response = member.getresponse()
            content = response.read()
            if response.status in (400, 401, 403) and re.search(rb"user name|auth|permission", content):
                raise InputError(
                    f"etcd at {member.host}:{member.port} has authentication turned on, and anyshard cannot log in "
                    "with a user name. Use an etcd without it; ETCDCTL_CERT gives a client certificate."
                )
            if response.status != 200:
                raise ValueError(f"status {response.status}, {content[:200]!r}")
            return json.loads(content)
        except (OSError, ValueError, http.client.HTTPException) as error:
            member.close()
            self._members.rotate(-1)
            raise RendezvousConnectionError(f"etcd at {member.host}:{member.port}: {error}") from None


def _encode(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _tls_context() -> ssl.SSLContext:
    """Take the certificates from the variables that etcdctl reads."""
    try:
        context = ssl.create_default_context(cafile=os.environ.get("ETCDCTL_CACERT"))
        if certificate := os.environ.get("ETCDCTL_CERT"):
            context.load_cert_chain(certificate, os.environ.get("ETCDCTL_KEY"))
    except OSError as error:
        raise InputError(f"ETCDCTL_CACERT, ETCDCTL_CERT or ETCDCTL_KEY cannot be used ({error}); check them.") from None
    return context
