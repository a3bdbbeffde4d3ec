"""Ninja starts every compiler through this file, which waits for the job pool and reports back.

Usage: launcher.py TARGET COMPILER ARGUMENT...
"""

import json
import os
import socket
import subprocess
import sys


def relative(argument: str) -> str:
    """CMake names the source by its whole path, which __FILE__ would put into the object."""
    project = os.path.dirname(os.path.realpath(os.getcwd())) + os.sep
    if os.path.isabs(argument) and os.path.realpath(argument).startswith(project):
        return "../" + os.path.realpath(argument)[len(project) :].replace(os.sep, "/")
    return argument


def object_of(command: list[str]) -> str:
    if "-o" in command:
        return command[command.index("-o") + 1]
    return next(argument[3:] for argument in command if argument.startswith(("/Fo", "-Fo")))


def depfile_of(command: list[str]) -> str | None:
    """CMake's, which follows a recipe's flags. Ninja deletes it once this process has ended."""
    return command[-command[::-1].index("-MF")] if "-MF" in command else None


def messages(output: bytes) -> str:
    """cl.exe writes in the console's code page, and lists thousands of torch's headers among its errors."""
    lines = output.splitlines(keepends=True)
    output = b"".join(line for line in lines if not line.startswith(b"Note: including file:"))[: 1 << 18]
    return output.decode("oem" if sys.platform == "win32" else "utf-8", errors="replace")


def main(target: str, *arguments: str) -> int:
    command = [relative(argument) for argument in arguments]
    port, token = os.environ["WHEELKILN_POOL"].split(":")
    with socket.create_connection(("127.0.0.1", int(port))) as pool, pool.makefile("rwb") as stream:

        def tell(message: object) -> bytes:
            stream.write(json.dumps(message).encode() + b"\n")
            stream.flush()
            return stream.readline().strip()

        status, answer = 1, tell({"token": token, "target": target})
        while answer.startswith(b"compile"):
            whole = [*command, *answer.decode().split()[1:]]
            done = subprocess.run(whole, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
            sys.stdout.buffer.write(done.stdout)
            status, output = done.returncode, messages(done.stdout)
            made = os.path.abspath(object_of(command))
            report = {"status": status, "output": output, "object": made, "depfile": depfile_of(command)}
            times = os.times()  # Windows counts no child's
            answer = tell({**report, "cpu": times.children_user + times.children_system})
    return 1 if status or answer != b"done" else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
