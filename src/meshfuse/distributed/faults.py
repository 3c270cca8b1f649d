"""Ending the whole job when one rank fails, with one message that says why.

Each rank keeps a connection to a hub in rank 0. The system closes it when the rank dies, and probes
it when the host is silent, so a rank that is busy for hours is never taken for dead. A rank's last
line is DONE or its error. The hub prints the first failure, and closing tells all ranks to stop.
"""

import json
import os
import secrets
import selectors
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import Any

from meshfuse.distributed.launchers import LOOPBACK, Launch, LaunchError, meeting_timeout, timeout

_PROBES = {"TCP_KEEPIDLE": 15, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}  # 30 s for a lost host
_SETTLE_SECONDS = 0.3  # a death makes its neighbours fail too, and is the cause to name
_VERDICT_SECONDS = 5
_UNWIND_SECONDS = 10
_GREETING_SECONDS = 10
_DONE = b"null\n"


def _probed(connection: socket.socket) -> socket.socket:
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _PROBES.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return connection


def _line(connection: socket.socket) -> bytes:
    """Empty if the other end has gone."""
    with suppress(OSError), connection.makefile("rb", buffering=0) as stream:
        return line if (line := stream.readline(1 << 16)).endswith(b"\n") else b""
    return b""


def _say(text: str) -> None:
    print(f"Error: {text}", file=sys.stderr, flush=True)


class _Hub(threading.Thread):
    def __init__(self, hosts: list[str], is_local: bool) -> None:
        super().__init__(daemon=True)
        self.hosts, self.token = hosts, secrets.token_hex(16)
        self.listener = socket.create_server((LOOPBACK if is_local else "", 0), backlog=len(hosts))
        self.ranks: dict[socket.socket, int] = {}

    def _admit(self) -> str | None:
        self.listener.settimeout(meeting_timeout().total_seconds())
        with self.listener, suppress(TimeoutError):
            while len(self.ranks) < len(self.hosts):
                connection, _ = self.listener.accept()
                connection.settimeout(_GREETING_SECONDS)
                token, _, rank = _line(connection).partition(b" ")
                if secrets.compare_digest(token, self.token.encode()):
                    self.ranks[_probed(connection)] = int(rank)
                else:
                    connection.close()
        absent = min(set(range(len(self.hosts))) - {*self.ranks.values()}, default=None)
        return None if absent is None else f"rank {absent} on {self.hosts[absent]}: cannot connect"

    def _first_failure(self) -> str | None:
        failures: dict[int, bytes] = {}
        with selectors.DefaultSelector() as selector:
            for connection in self.ranks:
                selector.register(connection, selectors.EVENT_READ, connection)
            deadline, busy = None, set(self.ranks)
            while busy and (deadline is None or time.monotonic() < deadline):
                for key, _ in selector.select(deadline and deadline - time.monotonic()):
                    busy.discard(key.data)
                    if (line := _line(key.data)) != _DONE:
                        selector.unregister(key.data)
                        failures[self.ranks[key.data]] = line
                        deadline = (deadline or time.monotonic() + _SETTLE_SECONDS) if line else -1
        if not failures:
            return None
        rank = min(failures, key=lambda rank: bool(failures[rank]))
        cause = json.loads(failures[rank] or '"killed, or its host is lost"')
        return f"rank {rank} on {self.hosts[rank]}: {cause}"

    def run(self) -> None:
        if failure := self._admit() or self._first_failure():
            _say(failure)
        for connection in self.ranks:
            with suppress(OSError), connection:
                connection.sendall(b"stop\n" if failure else _DONE)


class Watch:
    """This rank's connection to the hub. `hosts` has the name of each rank's."""

    def __init__(self, launch: Launch, store: Any, hosts: list[str]) -> None:
        self._rank, self._first_host, self._hub = launch.rank, hosts[0], None
        is_local = len(set(hosts)) == 1
        if launch.rank == 0:
            self._hub = hub = _Hub(hosts, is_local)
            hub.start()
            store.set("hub", f"{hub.listener.getsockname()[1]} {hub.token}")
        port, token = store.get("hub").decode().split()
        address = LOOPBACK if is_local else launch.host, int(port)
        try:
            self._connection = _probed(socket.create_connection(address, _GREETING_SECONDS))
        except OSError as error:
            raise LaunchError(
                f"rank {launch.rank} cannot reach rank 0 at {address}: {error}"
            ) from error
        self._connection.sendall(f"{token} {launch.rank}\n".encode())
        self._verdict: bytes | None = None
        self._has_verdict, self._is_ending = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        self._verdict = _line(self._connection)
        if not self._verdict and self._rank == 1:
            _say(f"rank 0 on {self._first_host}: killed, or its host is lost")
        self._has_verdict.set()
        if self._verdict != _DONE:
            if not self._is_ending.wait(1):
                os.kill(os.getpid(), signal.SIGTERM)  # the commands unwind, and remove their drafts
            time.sleep(_UNWIND_SECONDS)
            os._exit(1)  # a collective on a GPU never returns

    def _tell(self, failure: str | None) -> None:
        with suppress(OSError):
            self._connection.sendall(json.dumps(failure and failure[-8000:]).encode() + b"\n")

    def end(self, failure: str | None) -> bool:
        """Wait until all ranks are done or one has failed, and tell whether all are done."""
        self._is_ending.set()
        self._tell(failure)
        if failure is None and not self._has_verdict.wait(patience := timeout().total_seconds()):
            failure = f"it was done, and has waited {patience:g} s for the other ranks"
            self._tell(failure)
        if not self._has_verdict.wait(_VERDICT_SECONDS):
            _say(f"rank {self._rank}: {failure}; and rank 0 does not answer")
        elif self._hub is not None:
            self._hub.join()
        self._connection.close()
        return self._verdict == _DONE
