"""The program that stands in for ssh, when a cluster manager starts the agents.

Only the process that called the launcher is connected to the cluster. This hands it the launcher's ends of an
agent's input and output, over a Unix socket in a private folder, and lives for as long as the agent should.
It runs as a script, and so imports nothing of the engine.
"""

import os
import socket
import sys

if __name__ == "__main__":
    path, host = sys.argv[1:]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as caller:
        caller.connect(path)
        socket.send_fds(caller, [host.encode()], [0, 1])
        os.closerange(0, 2)
        sys.stderr.buffer.write(caller.recv(1 << 16))  # why the agent has failed, or nothing
