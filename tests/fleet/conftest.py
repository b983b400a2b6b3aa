"""A PostgreSQL server of the tests' own."""

import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.fake_gpu.card import wait_until

PASSWORD = "open-sesame"


class Server:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._numbers = programs, folder, itertools.count()
        self._user = {"user": "nobody"} if os.getuid() == 0 else {}  # it refuses to run as root
        (folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(folder, **self._user)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = probe.getsockname()[1]
        command = [programs / "initdb", "data", "--username=tuner", "--auth=scram-sha-256", "--pwfile=password", "-N"]
        subprocess.run([*command, "--encoding=UTF8"], cwd=folder, check=True, capture_output=True, **self._user)

    def start(self):
        command = [self._programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", ""]
        self._process = subprocess.Popen(command, cwd=self._folder, stderr=subprocess.DEVNULL, **self._user)
        wait_until(lambda: self.psql("SELECT 1", check=False) == "1")

    def crash(self):
        self._process.send_signal(signal.SIGQUIT)  # no checkpoint, and no goodbye to clients
        self._process.wait()

    def url(self, database, user="tuner", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{self.port}/{database}"

    def psql(self, statement, url=None, check=True):
        command = [self._programs / "psql", "-XAt", "-c", statement, url or self.url("postgres")]
        return subprocess.run(command, capture_output=True, text=True, check=check).stdout.strip()

    def new_database(self):
        name = f"job{next(self._numbers)}"
        self.psql(f"CREATE DATABASE {name}")
        return self.url(name)


@pytest.fixture(scope="session")
def server():
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *filter(None, [shutil.which("initdb")])]
    if not found:
        pytest.skip("needs PostgreSQL's initdb")
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(found[0]).resolve().parent, Path(folder))
        server.start()
        yield server
        server.crash()


@pytest.fixture
def storage(server):
    return server.new_database()
