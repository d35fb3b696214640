"""How the workers of a cell's nodes find each other. Threads stand for the nodes, on loopback."""

import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import AuthenticationError

import pytest
from command import wait_for

from sweeper.records import CellFolder, Result, files
from sweeper.records.nodes import Node, invitation
from sweeper.runtime import nodes

HEAD = Node("b", index=1, count=3, head="b", head_address="127.0.0.1")


@pytest.fixture
def place(tmp_path):
    return CellFolder(tmp_path / "cell")


@pytest.fixture
def admitted(place):
    """The peers that a listening head will have."""
    place.path.mkdir()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(nodes.accept_peers, HEAD, place)
        wait_for(invitation(place).exists)
        yield future
        files.write(place.outcome, Result("cancelled"))


def test_only_nodes_that_can_read_the_key_are_admitted_and_they_keep_slurms_order(place, admitted, tmp_path):
    assert invitation(place).stat().st_mode & 0o777 == 0o600
    offer, elsewhere = files.read(invitation(place), nodes.Invitation), CellFolder(tmp_path)
    socket.create_connection((HEAD.head_address, offer.port)).close()
    files.write(invitation(elsewhere), replace(offer, key=b"another job's"))
    with pytest.raises(AuthenticationError):
        nodes.connect(replace(HEAD, name="x"), elsewhere)
    pipes = [nodes.connect(replace(HEAD, name=name, index=index), place) for name, index in (("c", 2), ("a", 0))]
    peers = admitted.result(timeout=60)
    pipes[0].send("from c")
    assert ([peer.node.name for peer in peers], peers[1].pipe.recv()) == (["a", "c"], "from c")
    assert not invitation(place).exists()


def test_the_head_stops_waiting_for_a_node_that_reports_a_failure(place, admitted):
    files.write(place.outcome, Result("crashed", "c cannot connect"))
    assert admitted.result(timeout=60) is None
