"""Real kernels and scripts that start in a moment, as forks of one process that has torch.

That process imports nothing of ours. Whoever wants a fork runs this file, which asks for one, hands
on its output and its Ctrl-C, and ends with it. So it imports only the standard library.
"""

import importlib
import json
import os
import runpy
import signal
import socket
import socketserver
import sys
import threading
import traceback

# An optimizer or a dispatch mode imports the compiler, which takes as long as torch itself.
PRELOADED = ["torch", "torch._dynamo", "ipykernel.kernelapp", "ipykernel.debugger", "ipywidgets"]
SUCCESS = b"0"


class Fork(socketserver.StreamRequestHandler):
    def handle(self):
        for number, received in enumerate(socket.recv_fds(self.connection, 1, 2)[1], 1):
            os.dup2(received, number)
        folder, environment, sys.argv = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        # The connection tells a kernel when to end, and Jupyter is not its parent.
        os.environ.pop("JPY_PARENT_PID", None)
        sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        threading.Thread(target=self.receive_signals, daemon=True).start()
        run = runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module
        try:
            run(sys.argv[0], run_name="__main__")
            sys.stdout.flush()
            self.wfile.write(SUCCESS)
        except Exception:
            sys.stdout.flush()
            traceback.print_exc()

    def receive_signals(self):
        while number := self.connection.recv(1):
            os.kill(os.getpid(), number[0])
        os._exit(0)


class Forks(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def serve(address):
    for name in PRELOADED:
        importlib.import_module(name)
    with Forks(address, Fork) as forks:
        print("ready to fork", flush=True)
        forks.serve_forever()


def run_in_a_fork(address, *arguments):
    """The arguments start with a script or a module."""
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        socket.send_fds(link, [b" "], [1, 2])
        link.sendall(json.dumps([os.getcwd(), dict(os.environ), arguments]).encode() + b"\n")
        signal.signal(signal.SIGINT, lambda number, _: link.send(bytes([number])))
        sys.exit(link.recv(1) != SUCCESS)


if __name__ == "__main__":
    (run_in_a_fork if sys.argv[2:] else serve)(*sys.argv[1:])
