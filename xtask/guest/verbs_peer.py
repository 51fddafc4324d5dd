"""The other side of the pingpong and remote-memory examples, on rdma-core.

Usage: verbs_peer.py DEVICE INTERFACE, with a job a line on standard input:

    PROGRAM ROLE TCP_PORT IP SIZE [SERVICE COUNT]

ROLE and IP are this side's. It is Python because that is the one binding of libibverbs that the guest has.
"""

import ipaddress
import random
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import pyverbs.enums as verbs
from pyverbs.addr import AH, GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ, WC
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

# The bytes of `Endpoint` and of `RemoteRegion`.
ENDPOINT = struct.Struct(">3sB16s6sHIIIH")
REGION = struct.Struct(">QQI")
COUNTER = struct.Struct("=Q")
SERVICES = {"reliable": verbs.IBV_QPT_RC, "unreliable": verbs.IBV_QPT_UC, "datagram": verbs.IBV_QPT_UD}
REMOTE = verbs.IBV_ACCESS_REMOTE_WRITE | verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_REMOTE_ATOMIC
READS, MTU, NETWORK_HEADER, PATIENCE = 4, 1024, 40, 120
# From this size on, Linux makes a region as our driver does: by one command that lists its pages.
LISTED_REGION = 256 << 20
# The examples' own constants.
QUEUE_KEY = 0x11111111
FIRST_COUNT, ADDED, LAST_COUNT = 1000, 234, 2**64 - 1 - 1000
OLD, NEW = 1, 2


def check(condition: bool, complaint: str) -> None:
    if not condition:
        sys.exit(f"FAILED: the verbs peer: {complaint}")


def tries(complaint: str, pause: float) -> Iterator[None]:
    """Turns of a wait, which fails when they run out."""
    deadline = time.monotonic() + PATIENCE
    while True:
        yield
        check(time.monotonic() < deadline, complaint)
        time.sleep(pause)


def pattern(length: int, seed: int) -> bytes:
    return (bytes(range(251)) * (length // 251 + 2))[seed % 251 :][:length]


def read_hex(path: Path) -> bytes:
    return bytes.fromhex(path.read_text().replace(":", ""))


def meet(is_server: bool, port: int) -> socket.socket:
    if is_server:
        with socket.create_server(("127.0.0.1", port)) as listener:
            listener.settimeout(PATIENCE)
            print("listening", port, flush=True)
            return listener.accept()[0]
    waiting = tries("no server listens", 0.1)
    while True:
        next(waiting)
        try:
            return socket.create_connection(("127.0.0.1", port))
        except ConnectionRefusedError:
            pass


def find_gid(device: str, gid: bytes) -> int:
    port = Path("/sys/class/infiniband", device, "ports/1")
    waiting = tries("the port lacks the GID", 1)
    while True:
        next(waiting)
        for index in range(16):
            if read_hex(port / f"gids/{index}") == gid and "v2" in (port / f"gid_attrs/types/{index}").read_text():
                return index


class Side:
    """A queue pair, and a line to the example."""

    def __init__(self, context: Context, interface: str, line: socket.socket, ip: str, service: int) -> None:
        self.interface, self.line, self.service = interface, line, service
        address = ipaddress.ip_address(ip)
        self.gid = (bytes(10) + b"\xff\xff" if address.version == 4 else b"") + address.packed
        self.swap(b"\0")
        self.gid_index = find_gid(context.name, self.gid)
        self.domain, self.sent, self.received = PD(context), CQ(context, 16), CQ(context, 16)
        shape = QPInitAttr(service, scq=self.sent, rcq=self.received, cap=QPCap(8, 8, 1, 1, 64))
        self.pair = QP(self.domain, shape)
        self.peer, self.destination = 0, None
        self.settings = QPAttr(port_num=1)
        self.settings.qkey = QUEUE_KEY
        self.settings.qp_access_flags = REMOTE if service == verbs.IBV_QPT_RC else verbs.IBV_ACCESS_REMOTE_WRITE
        self.pair.to_init(self.settings)

    def swap(self, own: bytes) -> bytes:
        self.line.sendall(own)
        other = self.line.recv(len(own), socket.MSG_WAITALL)
        check(len(other) == len(own), "the other side has gone")
        return other

    def connect(self) -> None:
        own_mac, first = read_hex(Path("/sys/class/net", self.interface, "address")), random.getrandbits(24)
        own = ENDPOINT.pack(b"QP1", READS, self.gid, own_mac, 0, self.pair.qp_num, first, QUEUE_KEY, MTU)
        _, reads, gid, _, _, self.peer, their_first, _, mtu = ENDPOINT.unpack(self.swap(own))

        route = GlobalRoute(dgid=GID(gid.hex(":", 2)), sgid_index=self.gid_index, hop_limit=64)
        path, settings = AHAttr(port_num=1, is_global=1, gr=route), self.settings
        settings.ah_attr, settings.path_mtu = path, min(mtu, MTU).bit_length() - 8
        settings.dest_qp_num, settings.rq_psn, settings.sq_psn = self.peer, their_first, first
        settings.max_dest_rd_atomic, settings.max_rd_atomic = READS, min(reads, READS)
        settings.timeout, settings.retry_cnt, settings.rnr_retry, settings.min_rnr_timer = 17, 7, 6, 20
        self.pair.to_rts(settings)
        if self.service == verbs.IBV_QPT_UD:
            self.destination = AH(self.domain, attr=path)
        self.swap(b"\0")

    def region(self, length: int, remote: int = 0) -> MR:
        return MR(self.domain, length, verbs.IBV_ACCESS_LOCAL_WRITE | remote)

    def receive(self, region: MR) -> None:
        self.pair.post_recv(RecvWR(sg=[SGE(region.buf, region.length, region.lkey)], num_sge=1))

    def run(self, opcode: int, region: MR, length: int, finish: Callable[[SendWR], None] | None = None) -> None:
        """Posts one request, which `finish` may add to, and waits for it."""
        request = SendWR(opcode=opcode, num_sge=1, sg=[SGE(region.buf, length, region.lkey)])
        if self.destination:
            request.set_wr_ud(self.destination, self.peer, QUEUE_KEY)
        if finish:
            finish(request)
        self.pair.post_send(request)
        next_completion(self.sent)


def next_completion(queue: CQ) -> WC:
    waiting = tries("nothing completed", 0.002)
    while not (completions := queue.poll(1)[1]):
        next(waiting)
    check(completions[0].status == verbs.IBV_WC_SUCCESS, f"a completion has status {completions[0].status}")
    return completions[0]


def pingpong(side: Side, is_server: bool, size: int, count: int) -> None:
    header = NETWORK_HEADER if side.service == verbs.IBV_QPT_UD else 0
    outgoing, incoming = side.region(size + 1), side.region(header + size + 1)
    side.receive(incoming)
    side.connect()
    for number in range(2 * count):
        if number % 2 == is_server:
            outgoing.write(pattern(size, number), size)
            side.run(verbs.IBV_WR_SEND, outgoing, size)
        else:
            length = next_completion(side.received).byte_len - header
            check(incoming.read(length, header) == pattern(size, number), f"message {number} is wrong")
            side.receive(incoming)


def serve_memory(side: Side, size: int) -> None:
    memory, name = side.region(COUNTER.size + size, REMOTE), side.region(REGION.size)
    memory.write(COUNTER.pack(FIRST_COUNT) + pattern(size, OLD), memory.length)
    name.write(REGION.pack(memory.buf, memory.length, memory.rkey), REGION.size)
    side.receive(name)
    side.connect()

    def inline(request: SendWR) -> None:
        request.send_flags |= verbs.IBV_SEND_INLINE

    side.run(verbs.IBV_WR_SEND, name, REGION.size, inline)
    check(socket.ntohl(next_completion(side.received).imm_data) == NEW, "the immediate is wrong")
    check(memory.read(memory.length, 0) == COUNTER.pack(LAST_COUNT) + pattern(size, NEW), "the memory is wrong")
    side.swap(b"\0")


def visit_memory(side: Side, size: int) -> None:
    text, small = side.region(size), side.region(REGION.size)
    side.receive(small)
    side.connect()
    next_completion(side.received)
    counter, _, key = REGION.unpack(small.read(REGION.size, 0))

    def at_text(request: SendWR) -> None:
        request.set_wr_rdma(key, counter + COUNTER.size)

    def atomic(opcode: int, operand: int, expected: int) -> None:
        side.run(opcode, small, COUNTER.size, lambda request: request.set_wr_atomic(key, counter, operand, LAST_COUNT))
        check(small.read(COUNTER.size, 0) == COUNTER.pack(expected), "an atomic operation found something else")

    def fenced_with_immediate(request: SendWR) -> None:
        at_text(request)
        request.imm_data = socket.htonl(NEW)
        request.send_flags |= verbs.IBV_SEND_FENCE

    side.run(verbs.IBV_WR_RDMA_READ, text, size, at_text)
    check(text.read(size, 0) == pattern(size, OLD), "the read found something else")
    atomic(verbs.IBV_WR_ATOMIC_FETCH_AND_ADD, ADDED, FIRST_COUNT)
    atomic(verbs.IBV_WR_ATOMIC_CMP_AND_SWP, FIRST_COUNT + ADDED, FIRST_COUNT + ADDED)
    text.write(pattern(size, NEW), size)
    side.run(verbs.IBV_WR_RDMA_WRITE_WITH_IMM, text, size, fenced_with_immediate)
    side.swap(b"\0")


def play(context: Context, interface: str, job: list[str]) -> None:
    program, role, port, ip, size, *more = job
    service, count = more or ("reliable", "0")
    is_server = role == "server"
    with meet(is_server, int(port)) as line:
        side = Side(context, interface, line, ip, SERVICES[service])
        if program == "pingpong":
            pingpong(side, is_server, int(size), int(count))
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
