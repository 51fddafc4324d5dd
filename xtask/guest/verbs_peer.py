"""The other side of the pingpong, remote-memory and verbs-tour examples, on rdma-core.

Usage: verbs_peer.py DEVICE INTERFACE, with a job a line on standard input:

    PROGRAM ROLE TCP_PORT IP SIZE [SERVICE COUNT]

ROLE and IP are this side's. It is Python because that is the one binding of libibverbs that the guest has.
"""

import socket
import struct
import sys

import pyverbs.enums as verbs
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.wr import SendWR

from verbs_side import NETWORK_HEADER, NEW, OLD, REGION, REMOTE, Side, check, meet, next_completion, pattern
from verbs_tour import tour

SERVICES = {"reliable": verbs.IBV_QPT_RC, "unreliable": verbs.IBV_QPT_UC, "datagram": verbs.IBV_QPT_UD}
# From this size on, Linux makes a region as our driver does: by one command that lists its pages.
LISTED_REGION = 256 << 20
# Those of remote-memory.
COUNTER = struct.Struct("=Q")
FIRST_COUNT, ADDED, LAST_COUNT = 1000, 234, 2**64 - 1 - 1000


def pingpong(side: Side, service: int, is_server: bool, size: int, count: int) -> None:
    pair, header = side.create(service), NETWORK_HEADER if service == verbs.IBV_QPT_UD else 0
    outgoing, incoming = side.region(size + 1), side.region(header + size + 1)
    pair.receive(incoming)
    pair.connect()
    for number in range(2 * count):
        if number % 2 == is_server:
            outgoing.write(pattern(size, number), size)
            pair.run(verbs.IBV_WR_SEND, outgoing, size)
        else:
            length = next_completion(side.received).byte_len - header
            check(incoming.read(length, header) == pattern(size, number), f"message {number} is wrong")
            pair.receive(incoming)


def serve_memory(side: Side, size: int) -> None:
    pair = side.create(verbs.IBV_QPT_RC)
    memory, name = side.region(COUNTER.size + size, REMOTE), side.region(REGION.size)
    memory.write(COUNTER.pack(FIRST_COUNT) + pattern(size, OLD), memory.length)
    name.write(REGION.pack(memory.buf, memory.length, memory.rkey), REGION.size)
    pair.receive(name)
    pair.connect()

    def inline(request: SendWR) -> None:
        request.send_flags |= verbs.IBV_SEND_INLINE

    pair.run(verbs.IBV_WR_SEND, name, REGION.size, inline)
    check(socket.ntohl(next_completion(side.received).imm_data) == NEW, "the immediate is wrong")
    check(memory.read(memory.length, 0) == COUNTER.pack(LAST_COUNT) + pattern(size, NEW), "the memory is wrong")
    side.swap(b"\0")


def visit_memory(side: Side, size: int) -> None:
    pair = side.create(verbs.IBV_QPT_RC)
    text, small = side.region(size), side.region(REGION.size)
    pair.receive(small)
    pair.connect()
    next_completion(side.received)
    counter, _, key = REGION.unpack(small.read(REGION.size, 0))

    def at_text(request: SendWR) -> None:
        request.set_wr_rdma(key, counter + COUNTER.size)

    def atomic(opcode: int, operand: int, expected: int) -> None:
        pair.run(opcode, small, COUNTER.size, lambda request: request.set_wr_atomic(key, counter, operand, LAST_COUNT))
        check(small.read(COUNTER.size, 0) == COUNTER.pack(expected), "an atomic operation found something else")

    def fenced_with_immediate(request: SendWR) -> None:
        at_text(request)
        request.imm_data = socket.htonl(NEW)
        request.send_flags |= verbs.IBV_SEND_FENCE

    pair.run(verbs.IBV_WR_RDMA_READ, text, size, at_text)
    check(text.read(size, 0) == pattern(size, OLD), "the read found something else")
    atomic(verbs.IBV_WR_ATOMIC_FETCH_AND_ADD, ADDED, FIRST_COUNT)
    atomic(verbs.IBV_WR_ATOMIC_CMP_AND_SWP, FIRST_COUNT + ADDED, FIRST_COUNT + ADDED)
    text.write(pattern(size, NEW), size)
    pair.run(verbs.IBV_WR_RDMA_WRITE_WITH_IMM, text, size, fenced_with_immediate)
    side.swap(b"\0")


def play(context: Context, interface: str, job: list[str]) -> None:
    program, role, port, ip, size, *more = job
    service, count = more or ("reliable", "0")
    is_server = role == "server"
    with meet(is_server, int(port)) as line:
        side = Side(context, interface, line, ip)
        if program == "pingpong":
            pingpong(side, SERVICES[service], is_server, int(size), int(count))
        elif program == "verbs-tour":
            tour(side, is_server, int(size))
        else:
            (serve_memory if is_server else visit_memory)(side, int(size))
        side.swap(b"\0")
    print("verified", port, flush=True)


def main() -> None:
    _, device, interface = sys.argv
    if device.startswith("mlx5"):
        with Context(name=device) as context, PD(context) as domain:
            MR(domain, LISTED_REGION, verbs.IBV_ACCESS_LOCAL_WRITE | REMOTE).close()
    for job in sys.stdin:
        with Context(name=device) as context:
            play(context, interface, job.split())


if __name__ == "__main__":
    main()
