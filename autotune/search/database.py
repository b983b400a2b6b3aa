"""Workers on many hosts, which share their trials, claims and rows through Optuna's storage in PostgreSQL.

A trial goes into this host's journal first, and a row into its results folder. So an outage loses neither: the task is
taken again, and brings the database up to date.
"""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import optuna
import psycopg
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.exc import SQLAlchemyError

from ..errors import UserError
from ..files import digest
from ..records import parse
from ..spaces.space import Candidate, Space
from ..tables.format import Result, as_json
from .claims import Task, Team
from .study import Outcome, Study, read_trials
from .trials import check_time

PATIENCE_S, RETRY_S = 120, 1  # with a database that has stopped answering
EXAMPLE = "postgresql://user@host/database"

# A host that loses power closes no connection. With these, each end gives the other up within a minute.
_CONNECTION = {"connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 10, "tcp_user_timeout": 60_000}
_SERVER = "SET tcp_keepalives_idle = 20; SET tcp_keepalives_interval = 10; SET tcp_user_timeout = 60000"
_ERRORS = (psycopg.Error, SQLAlchemyError, optuna.exceptions.StorageInternalError)


def _settings(url: str) -> dict[str, Any]:
    """No message quotes the URL, which may hold a password."""
    scheme, _, rest = url.partition("://")
    if scheme.partition("+")[0] not in ("postgresql", "postgres"):
        raise UserError(f"--storage takes a PostgreSQL URL, as in {EXAMPLE}. The GPUs of one host need only --gpus.")
    fix = f"Write it as in {EXAMPLE}, with any @, / or % in a password as %40, %2F or %25."
    try:
        settings = conninfo_to_dict(f"postgresql://{rest}")
    except (psycopg.Error, UnicodeError):
        raise UserError(f"the URL of --storage cannot be read. {fix}") from None
    if any("@" in str(settings.get(part, "")) for part in ("host", "port", "dbname")):
        raise UserError(f"the URL of --storage has an @ out of place. {fix}")
    if not re.fullmatch(r"[\d,]*", str(settings.get("port", ""))):
        raise UserError(f"the port in the URL of --storage is not a number. {fix}")
    return _CONNECTION | settings | {"client_encoding": "utf8"}


def _origin(error: BaseException) -> BaseException:
    """The driver's own error, under those of SQLAlchemy and Optuna."""
    return error if isinstance(error, psycopg.Error) or not error.__cause__ else _origin(error.__cause__)


def _reason(error: BaseException) -> str:
    return str(_origin(error)).strip().partition("\n")[0].rstrip(".")


def _lock_key(name: str) -> int:
    return int(digest("tilefit", name), 16) >> 1  # PostgreSQL's are signed


class _SharedStudy(Study):
    """The journal and the database each get the trials that only the other has."""

    def __init__(self, space: Space, shared: optuna.Study, after_upload: Callable[[], None]) -> None:
        super().__init__(space, shared.study_name)
        self._shared, self._after_upload = shared, after_upload
        theirs = {space.candidate(variant, config): outcome for variant, config, outcome in read_trials(shared)}
        for candidate in [candidate for candidate in self.outcomes if candidate not in theirs]:
            self._upload(candidate)
        for candidate in [candidate for candidate in theirs if candidate not in self.outcomes]:
            super().record(candidate, theirs[candidate])

    def record(self, candidate: Candidate, outcome: Outcome) -> None:
        super().record(candidate, outcome)
        self._upload(candidate)

    def _upload(self, candidate: Candidate) -> None:
        self._shared.add_trial(self.as_optuna(candidate, self.outcomes[candidate]))
        self._after_upload()


class Database(Team):
    """A claim is an advisory lock, which PostgreSQL lets go when the connection that holds it ends."""

    def __init__(self, url: str, say: Callable[[str], None], deadline: float, *, redo: bool = False) -> None:
        """With `redo`, this host takes no decision of another's, and its own replace them."""
        super().__init__(say, deadline)
        self._settings, self._connections, self._redo = _settings(url), contextlib.ExitStack(), redo
        self._failing_since: float | None = None
        try:
            self._connect()
        except (*_ERRORS, UnicodeError, RuntimeError) as error:  # a malformed host; tables of another Optuna
            self.close()
            raise UserError(
                f"cannot use the database of --storage: {_reason(error)}. "
                "Check the URL, and that its user may create tables with the same Optuna version on every host."
            ) from None

    def _connect(self) -> None:
        self._locks = psycopg.connect(**self._settings, autocommit=True)
        self._connections.callback(self._locks.close)
        self._locks.execute(_SERVER)
        with self._locks.transaction():  # hosts that start together would each create Optuna's tables
            self._locks.execute("SELECT pg_advisory_xact_lock(%s)", [_lock_key("tables")])
            self._storage = optuna.storages.RDBStorage("postgresql+psycopg://", {"connect_args": self._settings})
        self._connections.callback(self._storage.engine.dispose)

    def close(self) -> None:
        self._connections.close()

    def _attempt(self, task: Task) -> bool:
        while True:
            try:
                if self._locks.closed:
                    self._connect()
                is_done = task()
            except _ERRORS as error:
                self.close()
                self._sit_out(error)
            else:
                self._failing_since = None
                return is_done

    def _sit_out(self, error: BaseException) -> None:
        may_pass = isinstance(_origin(error), psycopg.OperationalError)
        if may_pass and self._failing_since is None:
            self._failing_since = time.monotonic()
            self._say(f"The database has failed: {_reason(error)}. Trying again for {PATIENCE_S} s.")
        if not may_pass or time.monotonic() - (self._failing_since or 0) > PATIENCE_S:
            raise UserError(
                f"the database of --storage has failed: {_reason(error)}. "
                "Finished trials and rows are saved on this host. Repair the database, and run this again."
            ) from None
        check_time(self._deadline)
        time.sleep(RETRY_S)

    @contextlib.contextmanager
    def claim(self, name: str) -> Iterator[bool]:
        """After an error the claim stays until the connection is closed, which follows."""
        key = [_lock_key(name)]
        if self._locks.execute("SELECT pg_try_advisory_lock(%s)", key).fetchone() != (True,):
            yield False
            return
        with super().claim(name) as is_ours:
            yield is_ours
        self._locks.execute("SELECT pg_advisory_unlock(%s)", key)

    def _confirm_claims(self) -> None:
        """Optuna can ride out a restart by itself, but the claims end with it."""
        self._locks.execute("SELECT 1")
        self._failing_since = None

    def _shared(self, name: str) -> optuna.Study:
        try:
            return optuna.load_study(storage=self._storage, study_name=name)
        except KeyError:
            return optuna.create_study(storage=self._storage, study_name=name, load_if_exists=True)

    def study(self, space: Space, name: str) -> Study:
        return _SharedStudy(space, self._shared(name), self._confirm_claims)

    def decision(self, study: str, question: str) -> list[Result]:
        found = [] if self._redo else self._shared(study).user_attrs.get(question, [])
        return parse(list[Result], found, f"the database's study {study}:")

    def announce(self, study: str, question: str, rows: list[Result]) -> None:
        self._shared(study).set_user_attr(question, [as_json(replace(row, extra={})) for row in rows])
