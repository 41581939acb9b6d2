"""Real kernels that start in a moment, because each is forked from one process that has torch.

That process imports nothing of ours. Jupyter starts this file as the kernel, which asks for a fork,
hands on the signals that it gets, and ends with it. So it imports only the standard library.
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

# An optimizer or a dispatch mode imports the compiler, which takes as long as torch itself.
PRELOADED = ["torch", "torch._dynamo", "ipykernel.kernelapp", "ipykernel.debugger", "ipywidgets"]


class Kernel(socketserver.StreamRequestHandler):
    def handle(self):
        folder, environment, arguments = json.loads(self.rfile.readline())
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        # The connection tells when to end, and Jupyter is not the parent of this process.
        os.environ.pop("JPY_PARENT_PID", None)
        sys.path[:0] = environment.get("PYTHONPATH", "").split(os.pathsep)
        sys.argv[1:] = arguments
        threading.Thread(target=self.receive_signals, daemon=True).start()
        runpy.run_module("ipykernel_launcher", run_name="__main__", alter_sys=True)

    def receive_signals(self):
        while number := self.connection.recv(1):
            os.kill(os.getpid(), number[0])
        os._exit(0)


class Forks(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    pass


def serve(address):
    for name in PRELOADED:
        importlib.import_module(name)
    with Forks(address, Kernel) as forks:
        print("ready to fork", flush=True)
        forks.serve_forever()


def stand_in(address, *arguments):
    with socket.socket(socket.AF_UNIX) as link:
        link.connect(address)
        link.sendall(json.dumps([os.getcwd(), dict(os.environ), arguments]).encode() + b"\n")
        signal.signal(signal.SIGINT, lambda number, _: link.send(bytes([number])))
        link.recv(1)


if __name__ == "__main__":
    (stand_in if sys.argv[2:] else serve)(*sys.argv[1:])
