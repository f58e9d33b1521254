"""Answers MPICH's start-up look-ups (the line-based PMI-1 protocol), in place of ``mpiexec``."""

import secrets
import socket
import threading

_MAX_LINE = 1 << 20


class Rendezvous:
    """The key-value store and the barrier that a launch's workers on one host share."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        # MPICH names its shared memory after this, so no two launches may have the same.
        self._name = f"tfspark-{secrets.token_hex(8)}"
        self._values = {"PMI_process_mapping": f"(vector,(0,1,{workers}))"}
        self._barrier = threading.Barrier(workers)

    def serve(self, connection: socket.socket) -> None:
        """Answer one worker until it disconnects, or until ``close``."""
        with connection.makefile("r", encoding="latin-1", newline="\n") as lines:
            while line := lines.readline(_MAX_LINE):
                request = dict(word.partition("=")[::2] for word in line.split())
                try:
                    connection.sendall(f"cmd={self._answer(request)}\n".encode("latin-1"))
                except threading.BrokenBarrierError:
                    return

    def close(self) -> None:
        self._barrier.abort()

    def _answer(self, request: dict[str, str]) -> str:
        match request.get("cmd"):
            case "init":
                return "response_to_init pmi_version=1 pmi_subversion=1 rc=0"
            case "get_maxes":
                return "maxes kvsname_max=256 keylen_max=64 vallen_max=16384"
            case "get_appnum":
                return "appnum appnum=0"
            case "get_universe_size":
                return f"universe_size size={self._workers}"
            case "get_my_kvsname":
                return f"my_kvsname kvsname={self._name}"
            case "put":
                self._values[request["key"]] = request["value"]
                return "put_result rc=0"
            case "get" if request["key"] in self._values:
                return f"get_result rc=0 value={self._values[request['key']]}"
            case "get":
                return "get_result rc=-1 msg=key_not_found"
            case "barrier_in":
                self._barrier.wait()
                return "barrier_out"
            case "finalize":
                return "finalize_ack"
        raise ConnectionError(f"MPI ended with {request}")
