"""Connect the workers of a cell on several nodes. The head's worker listens, and each other node's connects to it."""

import os
import secrets
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from sweeper.records import CellFolder, files
from sweeper.records.nodes import Node, invitation, refresh

POLL_S = 0.2
CONNECT_S = 30
# A node that loses power closes no connection. These notice that in two minutes, before NCCL's own timeout.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


@dataclass
class Invitation:
    port: int
    key: bytes  # messages are pickles, so each side proves that it could read this


@dataclass(frozen=True)
class Peer:
    """Another node's worker, as the head sees it."""

    node: Node
    pipe: Connection


def accept_peers(head: Node, place: CellFolder) -> list[Peer] | None:
    """Wait for the other nodes, until the cell's timeout. None if one has written its failure as the outcome."""
    place.phase.write_text("waiting for its other nodes")
    peers: list[Peer] = []
    with socket.create_server(("", 0), family=_family(head)) as server:
        server.settimeout(POLL_S)
        offer = Invitation(server.getsockname()[1], secrets.token_bytes())
        umask = os.umask(0o077)
        files.write(invitation(place), offer)
        os.umask(umask)
        while len(peers) < head.count - 1:
            refresh(place.path)
            if place.outcome.exists():
                return None
            with suppress(OSError, EOFError, AuthenticationError):  # nobody yet, or a stranger
                pipe = _pipe(server.accept()[0])
                answer = _admit(pipe, offer.key)
                if answer:
                    peers.append(Peer(answer, pipe))
    invitation(place).unlink()
    return sorted(peers, key=lambda peer: peer.node.index)


def connect(node: Node, place: CellFolder) -> Connection:
    """Join the head's worker."""
    while not (offer := files.read_if_there(invitation(place), Invitation)):
        time.sleep(POLL_S)
        refresh(place.path)
    pipe = _pipe(socket.create_connection((node.head_address, offer.port), CONNECT_S))
    pipe.send_bytes(b"")
    answer_challenge(pipe, offer.key)
    deliver_challenge(pipe, offer.key)
    pipe.send(node)
    return pipe


@contextmanager
def reserved_port(head: Node) -> Iterator[int]:
    """A port for torch's store. Bound but not listening, it goes to no other socket, yet rank 0 can listen on it."""
    with socket.socket(_family(head)) as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def _admit(pipe: Connection, key: bytes) -> Node | None:
    """A node speaks first, so that a stranger who connects and says nothing cannot hold up the others."""
    if not pipe.poll(CONNECT_S):
        return None
    pipe.recv_bytes(maxlength=0)
    deliver_challenge(pipe, key)
    answer_challenge(pipe, key)
    return pipe.recv()


def _pipe(connected: socket.socket) -> Connection:
    connected.setblocking(True)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in KEEPALIVE.items():
        connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return Connection(connected.detach())


def _family(node: Node) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in node.head_address else socket.AF_INET
