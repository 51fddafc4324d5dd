"""Linux's side of protocol-rds.sh, on an AF_RDS socket: `echo OWN_IP`, or `ask OWN_IP SERVER_IP COUNT`."""

import random
import select
import socket
import sys
import time

SOL_RDS = 276
SO_RDS_TRANSPORT = 8
RDS_TRANS_IB = 0
SO_SNDBUFFORCE = 32
LONGEST = 1 << 20
SIZES = [1, 0, 4095, 4096, 4097, 8192, 100_001, LONGEST]
ECHO_PORT = 7
WINDOW = 4


def bound(ip: str, port: int) -> socket.socket:
    rds = socket.socket(socket.AF_RDS, socket.SOCK_SEQPACKET)
    rds.setsockopt(SOL_RDS, SO_RDS_TRANSPORT, RDS_TRANS_IB)
    rds.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, 8 * LONGEST)
    rds.bind((ip, port))
    rds.settimeout(180)
    return rds


def echo(ip: str) -> None:
    rds = bound(ip, ECHO_PORT)
    # With so little room, and a late start, the port is congested.
    rds.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    print("listening", flush=True)
    select.select([rds], [], [], 180)
    time.sleep(2)
    while True:
        rds.sendto(*rds.recvfrom(LONGEST + 1))


def message(number: int) -> bytes:
    return random.Random(number).randbytes(SIZES[number % len(SIZES)])


def ask(ip: str, server: str, count: int) -> None:
    rds = bound(ip, 4001)
    rds.sendto(b"", (server, 0))
    if rds.recvfrom(1) != (b"", (server, 0)):
        sys.exit("the ping has another answer than a pong")
    for number in range(count + WINDOW):
        if number >= WINDOW and rds.recvfrom(LONGEST + 1) != (message(number - WINDOW), (server, ECHO_PORT)):
            sys.exit(f"message {number - WINDOW} came back changed")
        if number < count:
            rds.sendto(message(number), (server, ECHO_PORT))


if __name__ == "__main__":
    if sys.argv[1] == "echo":
        echo(sys.argv[2])
    else:
        ask(sys.argv[2], sys.argv[3], int(sys.argv[4]))
