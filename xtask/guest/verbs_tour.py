"""The other side of the verbs-tour example, step for step."""

import os
import struct

import pyverbs.cm_enums as cm
import pyverbs.enums as verbs
from pyverbs.addr import AH
from pyverbs.cmid import CMID, AddrInfo, CMEvent, CMEventChannel, UDParam
from pyverbs.mr import MR, MW, MWBind, MWBindInfo
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr, QPInitAttrEx
from pyverbs.srq import SRQ, SrqAttr, SrqInitAttr, SrqInitAttrEx
from pyverbs.wr import SendWR
from pyverbs.xrcd import XRCD, XRCDInitAttr

from verbs_side import NETWORK_HEADER, NEW, OLD, REGION, REMOTE, Pair, Side, check, next_completion, pattern, whole

# The example's own constants.
GROUP, GROUP_BYTES, MARGIN = "239.1.2.3", 1000, 104
NUMBER = struct.Struct(">I")
ALL_MEMBERS = 0xFFFFFF


def filled(side: Side, size: int, seed: int) -> MR:
    region = side.region(size)
    region.write(pattern(size, seed), size)
    return region


def share_receives(side: Side, size: int) -> None:
    shared, rooms = SRQ(side.domain, SrqInitAttr(SrqAttr(max_wr=2))), [side.region(size) for _ in range(2)]
    pairs = [side.create(verbs.IBV_QPT_RC, shared) for _ in rooms]
    for room in rooms:
        shared.post_recv(whole(room))
    for pair in pairs:
        pair.connect()
    for seed, (pair, room) in enumerate(zip(pairs, rooms, strict=True)):
        pair.run(verbs.IBV_WR_SEND, filled(side, size, seed), size)
        check(next_completion(side.received).qp_num == pair.pair.qp_num, "a message came to the wrong queue pair")
        check(room.read(size, 0) == pattern(size, seed), "a shared receive holds something else")
    side.swap(b"\0")
    for pair in pairs:
        pair.pair.modify(QPAttr(qp_state=verbs.IBV_QPS_ERR), verbs.IBV_QP_STATE)


def lend(side: Side, size: int) -> None:
    """A program cannot have a fast region, so a second window of type 2 takes its turn."""
    pair, memory, note = (
        side.create(verbs.IBV_QPT_RC),
        side.region(MARGIN + size, verbs.IBV_ACCESS_MW_BIND),
        side.region(8),
    )
    pair.connect()
    part = MWBindInfo(memory, memory.buf + MARGIN, size, REMOTE)

    def run(request: SendWR) -> None:
        pair.pair.post_send(request)
        next_completion(side.sent)

    def bind(window: MW) -> int:
        request = SendWR(opcode=verbs.IBV_WR_BIND_MW)
        request.set_bind_wr(window, part)
        run(request)
        return int(request.rkey)

    def bind_in_domain(window: MW, to: MWBindInfo) -> int:
        pair.pair.bind_mw(window, MWBind(to, verbs.IBV_SEND_SIGNALED))
        next_completion(side.sent)
        return int(window.rkey)

    for kind in (verbs.IBV_MW_TYPE_2, verbs.IBV_MW_TYPE_1, verbs.IBV_MW_TYPE_2):
        window, peer_closes = MW(side.domain, kind), kind == verbs.IBV_MW_TYPE_2
        memory.write(bytes(MARGIN) + pattern(size, OLD), memory.length)
        pair.receive(note)
        key = bind(window) if peer_closes else bind_in_domain(window, part)
        side.swap(REGION.pack(memory.buf + MARGIN, size, key))
        done = next_completion(side.received)
        # Soft-RoCE sets the kernel's bit for this, which is not IBV_WC_WITH_INV. The key shares the immediate's place.
        check(not peer_closes or done.imm_data == key, "the peer did not close the key")
        check(memory.read(memory.length, 0) == bytes(MARGIN) + pattern(size, NEW), "the lent memory is wrong")
        if not peer_closes:
            bind_in_domain(window, MWBindInfo(memory, memory.buf, 0, 0))
        window.close()

    with MW(side.domain, verbs.IBV_MW_TYPE_2) as window:
        unbind = SendWR(opcode=verbs.IBV_WR_LOCAL_INV)
        unbind.imm_data = bind(window)
        run(unbind)
        side.swap(REGION.pack(memory.buf + MARGIN, size, unbind.imm_data))
        side.swap(b"\0")


def borrow(side: Side, size: int) -> None:
    pair, text = side.create(verbs.IBV_QPT_RC), side.region(size)
    pair.connect()
    address = key = 0

    def there(request: SendWR) -> None:
        request.set_wr_rdma(key, address)

    def closing(request: SendWR) -> None:
        request.imm_data = key

    for closes in (True, False, True):
        address, _, key = REGION.unpack(side.swap(bytes(REGION.size)))
        pair.run(verbs.IBV_WR_RDMA_READ, text, size, there)
        check(text.read(size, 0) == pattern(size, OLD), "the borrowed memory is wrong")
        text.write(pattern(size, NEW), size)
        pair.run(verbs.IBV_WR_RDMA_WRITE, text, size, there)
        if closes:
            pair.run(verbs.IBV_WR_SEND_WITH_INV, text, 8, closing)
        else:
            pair.run(verbs.IBV_WR_SEND, text, 8)
    address, _, key = REGION.unpack(side.swap(bytes(REGION.size)))
    pair.post(verbs.IBV_WR_RDMA_READ, text, size, there)
    next_completion(side.sent, verbs.IBV_WC_REM_ACCESS_ERR)
    side.swap(b"\0")


def multicast(side: Side, is_server: bool) -> None:
    """Python can join a group only through the connection manager."""
    channel = CMEventChannel()
    member = CMID(creator=channel, port_space=cm.RDMA_PS_UDP)

    def expect(kind: int) -> CMEvent:
        event = CMEvent(channel)
        check(event.event_type == kind, f"the connection manager says {event.event_str()}")
        return event

    member.bind_addr(AddrInfo(src=side.ip, port_space=cm.RDMA_PS_UDP, flags=cm.RAI_PASSIVE))
    member.resolve_addr(AddrInfo(src=side.ip, dst=GROUP))
    expect(cm.RDMA_CM_EVENT_ADDR_RESOLVED).ack_cm_event()
    member.create_qp(QPInitAttr(verbs.IBV_QPT_UD, cap=QPCap(8, 8, 1, 1, 64)))
    member.join_multicast(addr=AddrInfo(src=GROUP))
    joined = expect(cm.RDMA_CM_EVENT_MULTICAST_JOIN)
    way = UDParam(joined)
    group = AH(member.pd, attr=way.ah_attr)
    joined.ack_cm_event()
    text, *rooms = (member.reg_msgs(NETWORK_HEADER + GROUP_BYTES) for _ in range(3))
    for room in rooms:
        member.post_recv(room)
    side.swap(b"\0")

    text.write(pattern(GROUP_BYTES, is_server), GROUP_BYTES)
    member.post_ud_send(text, group, rqpn=ALL_MEMBERS, length=GROUP_BYTES, flags=verbs.IBV_SEND_SIGNALED)
    member.get_send_comp()
    # Whether its own comes back is the device's choice.
    for room in rooms:
        member.get_recv_comp()
        if room.read(GROUP_BYTES, NETWORK_HEADER) == pattern(GROUP_BYTES, not is_server):
            break
    else:
        check(False, "the group's datagram is wrong")
    side.swap(b"\0")
    member.leave_multicast(AddrInfo(src=GROUP))


def extended(side: Side, is_server: bool, size: int) -> None:
    context, flags = side.context, verbs.IBV_XRCD_INIT_ATTR_FD | verbs.IBV_XRCD_INIT_ATTR_OFLAGS
    domain, wish = XRCD(context, XRCDInitAttr(flags, os.O_CREAT, -1)), SrqInitAttrEx(max_wr=1)
    wish.srq_type, wish.pd, wish.xrcd, wish.cq = verbs.IBV_SRQT_XRC, side.domain, domain, side.received
    wish.comp_mask = verbs.IBV_SRQ_INIT_ATTR_TYPE | verbs.IBV_SRQ_INIT_ATTR_PD
    wish.comp_mask |= verbs.IBV_SRQ_INIT_ATTR_CQ | verbs.IBV_SRQ_INIT_ATTR_XRCD
    queues, rooms = [SRQ(context, wish) for _ in range(2)], [side.region(size, REMOTE) for _ in range(2)]
    for queue, room in zip(queues, rooms, strict=True):
        queue.post_recv(whole(room))
    sends, receives = verbs.IBV_QPT_XRC_SEND, verbs.IBV_QPT_XRC_RECV
    in_domain, room_to_send = verbs.IBV_QP_INIT_ATTR_PD, QPCap(8, 0, 1, 0)
    shape = QPInitAttrEx(qp_type=sends, comp_mask=in_domain, pd=side.domain, scq=side.sent, cap=room_to_send)
    sender = Pair(side, QP(context, shape), sends)
    shape = QPInitAttrEx(qp_type=receives, comp_mask=verbs.IBV_QP_INIT_ATTR_XRCD, xrcd=domain)
    receiver = Pair(side, QP(context, shape), receives)
    for pair in (receiver, sender) if is_server else (sender, receiver):
        pair.connect()
    theirs = [NUMBER.unpack(side.swap(NUMBER.pack(queue.get_srq_num())))[0] for queue in queues]
    number = 0

    def to_queue(request: SendWR) -> None:
        request.set_qp_type_xrc(number)

    for seed, number in enumerate(theirs):  # noqa: B007
        sender.run(verbs.IBV_WR_SEND, filled(side, size, seed), size, to_queue)
        next_completion(side.received)
        check(rooms[seed].read(size, 0) == pattern(size, seed), "an XRC queue holds something else")

    memory, text = side.region(size, REMOTE), side.region(size)
    memory.write(pattern(size, OLD), size)
    address, _, key = REGION.unpack(side.swap(REGION.pack(memory.buf, size, memory.rkey)))

    def there(request: SendWR) -> None:
        to_queue(request)
        request.set_wr_rdma(key, address)

    sender.run(verbs.IBV_WR_RDMA_READ, text, size, there)
    check(text.read(size, 0) == pattern(size, OLD), "a read through XRC found something else")
    sender.run(verbs.IBV_WR_RDMA_WRITE, filled(side, size, NEW), size, there)
    side.swap(b"\0")
    check(memory.read(size, 0) == pattern(size, NEW), "a write through XRC left something else")


def tour(side: Side, is_server: bool, size: int) -> None:
    share_receives(side, size)
    for role in (lend, borrow) if is_server else (borrow, lend):
        role(side, size)
    multicast(side, is_server)
    # Soft-RoCE has no XRC.
    if side.context.name.startswith("mlx5"):
        extended(side, is_server, size)
