"""A first job: says hello, and shows that it is alone."""

import os
import socket

print("Hello from a sandbox.")
print("user:", os.getuid())
print("network devices:", ", ".join(name for _, name in socket.if_nameindex()))
