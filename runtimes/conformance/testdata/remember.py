"""Holds what a checkpoint must keep, and prints the value of each line of its input."""
import mmap
import os
import socket
import sys

listener = socket.create_server(("127.0.0.1", 8000))
near = socket.create_connection(("127.0.0.1", 8000))
far, _ = listener.accept()
near.send(b"in flight")
log = open("log", "w", buffering=1)
log.write("before\n")
with open("/tmp/mapped", "w+b") as file:
    file.truncate(4)
    mapped = mmap.mmap(file.fileno(), 4)
mapped[:2] = b"ab"
os.mkfifo("/tmp/fifo")
remembered: list[int] = []

for line in sys.stdin:
    print(f"<{eval(line)}>", flush=True)
