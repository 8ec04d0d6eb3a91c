"""A substitute for `python -m stoutflow` that does not repeat the imports on each start.

    forking.py serve SOCKET        imports the project, and forks a child for each client
    forking.py SOCKET ARGUMENT...  is a client, which runs `stoutflow ARGUMENT...` in such a child

The child gets the client's standard streams, directory, environment and signals, and the client
exits as it does. The server only ever imports: Polars cannot be forked once it has computed.
"""

import atexit
import marshal
import os
import select
import signal
import socket
import sys

PRELOADED_MODULES = """
    stoutflow.cli stoutflow.run.state_scanner stoutflow.run.show stoutflow.run.watch
    stoutflow.web.server stoutflow.report.html stoutflow.report.terminal stoutflow.report.progress
    lightgbm numba sklearn.ensemble sklearn.linear_model sklearn.neural_network sklearn.pipeline
"""


def run_client(address, arguments):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        request = marshal.dumps((arguments, os.path.realpath(os.curdir), dict(os.environ)))
        socket.send_fds(server, [request], [0, 1, 2])
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM):
            signal.signal(number, lambda number, _: server.send(bytes([number])))
        code = int(server.recv(9))
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    sys.exit(code)


def serve(address):
    """Serve until standard input closes. Return only in a fork, with its client's connection."""
    import gc
    from importlib import import_module
    from pathlib import Path

    gc.disable()
    for module in PRELOADED_MODULES.split():
        import_module(module)
    sys.modules["numba"].njit(lambda: 0)()  # its first call takes half a second
    threads = [name.read_text() for name in Path("/proc/self/task").glob("*/comm")]
    assert "polars-0\n" not in threads, (
        "a module of PRELOADED_MODULES computes with Polars on import"
    )
    gc.freeze()
    gc.enable()
    forks = []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(address)
        listener.listen()
        print("ready", flush=True)
        while listener in select.select([listener, sys.stdin], [], [])[0]:
            connection = listener.accept()[0]
            if not (fork := os.fork()):
                return connection
            connection.close()
            forks.append(fork)
    for fork in forks:
        os.waitpid(fork, os.WNOHANG)  # so that `time` counts their work
    os._exit(0)


def run_request(connection):
    """Fork once more, because only a parent can read a process's exit status."""
    import runpy

    request, streams, *_ = socket.recv_fds(connection, 1 << 20, 3)
    exit_reader, exit_writer = os.pipe()  # the child holds one end open for as long as it lives
    if not (child := os.fork()):
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
    for stream in streams:
        os.close(stream)
    if child:
        os.close(exit_writer)
        supervise_child(child, exit_reader, connection)
    connection.close()
    sys.argv[1:], directory, environment = marshal.loads(request)
    os.chdir(directory)
    os.environ.clear()
    os.environ.update(environment)
    sys.stdin = os.fdopen(0, closefd=False)  # the server's own was a pipe, and remembers that
    try:
        runpy.run_module("stoutflow", run_name="__main__", alter_sys=True)
    except SystemExit as exit_request:
        return exit_request.code


def supervise_child(child, exit_reader, connection):
    try:
        while exit_reader not in select.select([exit_reader, connection], [], [])[0]:
            if not (number := connection.recv(1)):
                os.kill(child, signal.SIGKILL)  # as the client was
                break
            os.kill(child, number[0])
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())
    finally:
        os._exit(0)


def exit_immediately():
    """Skip the interpreter's teardown of the modules, which costs as much as a small scan."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code or 0)


if __name__ == "__main__" and sys.argv[1] == "serve":
    atexit.register(exit_immediately)
    code = 1  # of an uncaught exception
    code = run_request(serve(sys.argv[2]))
elif __name__ == "__main__":
    run_client(sys.argv[1], sys.argv[2:])
