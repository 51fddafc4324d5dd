"""What the peers on rdma-core share: meeting an example, and connecting to its queue pairs."""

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
from pyverbs.srq import SRQ
from pyverbs.wr import SGE, RecvWR, SendWR

# The bytes of `Endpoint` and of `RemoteRegion`.
ENDPOINT = struct.Struct(">3sB16s6sHIIIH")
REGION = struct.Struct(">QQI")
REMOTE = verbs.IBV_ACCESS_REMOTE_WRITE | verbs.IBV_ACCESS_REMOTE_READ | verbs.IBV_ACCESS_REMOTE_ATOMIC
RIGHTS = {verbs.IBV_QPT_RC: REMOTE, verbs.IBV_QPT_XRC_RECV: REMOTE, verbs.IBV_QPT_UC: verbs.IBV_ACCESS_REMOTE_WRITE}
READS, MTU, NETWORK_HEADER, PATIENCE = 4, 1024, 40, 120
# The examples' own constants.
QUEUE_KEY = 0x11111111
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
    """A domain, and a line to the example."""

    def __init__(self, context: Context, interface: str, line: socket.socket, ip: str) -> None:
        self.context, self.interface, self.line, self.ip = context, interface, line, ip
        address = ipaddress.ip_address(ip)
        self.gid = (bytes(10) + b"\xff\xff" if address.version == 4 else b"") + address.packed
        self.swap(b"\0")
        self.gid_index = find_gid(context.name, self.gid)
        self.domain, self.sent, self.received = PD(context), CQ(context, 16), CQ(context, 16)

    def swap(self, own: bytes) -> bytes:
        self.line.sendall(own)
        other = self.line.recv(len(own), socket.MSG_WAITALL)
        check(len(other) == len(own), "the other side has gone")
        return other

    def region(self, length: int, rights: int = 0) -> MR:
        return MR(self.domain, length, verbs.IBV_ACCESS_LOCAL_WRITE | rights)

    def create(self, service: int, shared: SRQ | None = None) -> "Pair":
        shape = QPInitAttr(service, scq=self.sent, rcq=self.received, srq=shared, cap=QPCap(8, 8, 1, 1, 64))
        return Pair(self, QP(self.domain, shape), service)


class Pair:
    """A queue pair, whose peer is the example's."""

    def __init__(self, side: Side, pair: QP, service: int) -> None:
        self.side, self.pair, self.service = side, pair, service
        self.peer, self.destination = 0, None
        self.settings = QPAttr(port_num=1)
        self.settings.qkey = QUEUE_KEY
        self.settings.qp_access_flags = RIGHTS.get(service, 0)
        self.pair.to_init(self.settings)

    def connect(self) -> None:
        side = self.side
        own_mac, first = read_hex(Path("/sys/class/net", side.interface, "address")), random.getrandbits(24)
        own = ENDPOINT.pack(b"QP1", READS, side.gid, own_mac, 0, self.pair.qp_num, first, QUEUE_KEY, MTU)
        _, reads, gid, _, _, self.peer, their_first, _, mtu = ENDPOINT.unpack(side.swap(own))

        route = GlobalRoute(dgid=GID(gid.hex(":", 2)), sgid_index=side.gid_index, hop_limit=64)
        path, settings = AHAttr(port_num=1, is_global=1, gr=route), self.settings
        settings.ah_attr, settings.path_mtu = path, min(mtu, MTU).bit_length() - 8
        settings.dest_qp_num, settings.rq_psn, settings.sq_psn = self.peer, their_first, first
        settings.max_dest_rd_atomic, settings.max_rd_atomic = READS, min(reads, READS)
        settings.timeout, settings.retry_cnt, settings.rnr_retry, settings.min_rnr_timer = 17, 7, 6, 20
        self.pair.to_rts(settings)
        if self.service == verbs.IBV_QPT_UD:
            self.destination = AH(side.domain, attr=path)
        side.swap(b"\0")

    def receive(self, region: MR) -> None:
        self.pair.post_recv(whole(region))

    def post(self, opcode: int, region: MR, length: int, finish: Callable[[SendWR], None] | None = None) -> None:
        """Posts one request, which `finish` may add to."""
        request = SendWR(opcode=opcode, num_sge=1, sg=[SGE(region.buf, length, region.lkey)])
        if self.destination:
            request.set_wr_ud(self.destination, self.peer, QUEUE_KEY)
        if finish:
            finish(request)
        self.pair.post_send(request)

    def run(self, opcode: int, region: MR, length: int, finish: Callable[[SendWR], None] | None = None) -> None:
        """The same, and waits for it."""
        self.post(opcode, region, length, finish)
        next_completion(self.side.sent)


def whole(region: MR) -> RecvWR:
    return RecvWR(sg=[SGE(region.buf, region.length, region.lkey)], num_sge=1)


def next_completion(queue: CQ, status: int = verbs.IBV_WC_SUCCESS) -> WC:
    waiting = tries("nothing completed", 0.002)
    while not (completions := queue.poll(1)[1]):
        next(waiting)
    check(completions[0].status == status, f"a completion has status {completions[0].status}")
    return completions[0]
