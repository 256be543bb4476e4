"""Reach Optuna's storage, and keep its password out of every message and file."""

from __future__ import annotations

import itertools
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage, RDBStorage
from sqlalchemy import URL, NullPool, QueuePool, make_url
from sqlalchemy.exc import ArgumentError, SQLAlchemyError

from autotune.core.errors import BadInputError, BrokenSetupError
from autotune.core.layout import RunFolder
from autotune.study.manifest import Manifest

_NO_RECORD = "Record does not exist."  # Optuna's words
_URL_FORM = "postgresql://USER:PASSWORD@HOST/DATABASE"
CREATED_AS = "created_as"  # a study's user attr, which the dashboard keeps when it renames the study


def _parsed(url: str) -> URL:
    try:
        parsed = make_url(url)
        parsed.get_dialect()
    except (ArgumentError, ValueError):
        raise BadInputError(f"--storage is not a database URL. Write it as {_URL_FORM}") from None
    if "@" in (parsed.host or ""):
        raise BadInputError("--storage: write an @ in the password as %40.")
    return parsed.set(drivername="postgresql+psycopg") if parsed.drivername == "postgresql" else parsed


def without_password(url: str) -> str:
    parsed = _parsed(url).difference_update_query(["password", "sslpassword"])
    bare = URL.create(parsed.drivername, parsed.username, None, parsed.host, parsed.port, parsed.database, parsed.query)
    return bare.render_as_string()


def open_storage(folder: RunFolder, url: str | None) -> BaseStorage:
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    return optuna.storages.get_storage(_server(url) if url else _sqlite(folder))


def _server(url: str) -> RDBStorage:
    try:
        # A connection that sat idle through a day-long trial may have been dropped.
        return RDBStorage(_parsed(url).render_as_string(hide_password=False), engine_kwargs={"pool_pre_ping": True})
    except ImportError:
        raise BrokenSetupError(
            "--storage needs a database driver. For PostgreSQL, install autotune's `postgres` extra."
        ) from None
    except SQLAlchemyError as error:
        raise BrokenSetupError(
            f"cannot open the study at {without_password(url)}: {_cause(error)}\n"
            f"Check the server, and give the whole URL with --storage or in AUTOTUNE_STORAGE: {_URL_FORM}"
        ) from None


def create_database(path: Path) -> None:
    """Optuna makes its tables in several steps, and cannot open the file if it is killed between them."""
    draft = path.with_name(f".{path.name}.new")
    for leftover in path.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    RDBStorage(URL.create("sqlite", database=str(draft)).render_as_string()).engine.dispose()
    with closing(sqlite3.connect(draft)) as connection:
        connection.execute("PRAGMA journal_mode=WAL")  # so that a dashboard's reads never block us
    draft.replace(path)


def _sqlite(folder: RunFolder) -> RDBStorage:
    path = folder.database.resolve()
    if not path.exists():
        create_database(path)
    url = URL.create("sqlite", database=str(path)).render_as_string()
    can_write = is_writable(folder)
    # A reader that cannot write connects afresh each time, because the folder's owner may resume the study.
    pool = QueuePool if can_write else NullPool
    try:
        return RDBStorage(url, engine_kwargs={"creator": lambda: _connect(path, can_write), "poolclass": pool})
    except (SQLAlchemyError, RuntimeError) as error:
        advice = "Restore it, or start again with another --out" if can_write else "Try a copy that you can write to"
        raise BadInputError(f"{folder.database} cannot be opened: {_cause(error)}. {advice}.") from error


def is_writable(folder: RunFolder) -> bool:
    return all(os.access(path, os.W_OK) for path in (folder.path, folder.database) if path.exists())


def _connect(path: Path, can_write: bool) -> sqlite3.Connection:
    # Even a reader makes a write-ahead log, unless it calls the file immutable. With no log, the file is whole.
    mode = "mode=rw" if can_write else "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
    connection = sqlite3.connect(f"{path.as_uri()}?{mode}", timeout=60, uri=True, check_same_thread=False)
    connection.execute("PRAGMA synchronous=NORMAL")  # WAL makes this safe, and outcome.json is synced on its own.
    return connection


def storage_for(folder: RunFolder, manifest: Manifest, url: str | None) -> BaseStorage:
    """The storage of a study that exists. `url` may add the password that the manifest leaves out."""
    if url and manifest.storage is None:
        raise BadInputError(f"{folder.path} keeps its study in study.db. Leave --storage out, or choose another --out.")
    if manifest.storage is None and not folder.database.exists():
        raise BadInputError(f"{folder.database} is missing. Restore it, or start again with another --out.")
    return open_storage(folder, url or manifest.storage)


def original_names(storage: BaseStorage) -> dict[str, str]:
    """Maps the name that each study was created with to the one that it has now."""
    names = [(s.user_attrs.get(CREATED_AS, s.study_name), s.study_name) for s in storage.get_all_studies()]
    return dict(names) | {first: now for first, now in names if first == now}  # not a copy, while the original is there


def unused_name(storage: BaseStorage, name: str) -> str:
    """The name, with a number if it is taken. Run folders whose targets have the same name may share a database."""
    taken = {*optuna.get_all_study_names(storage), *original_names(storage)}
    candidates = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0] or type(error).__name__


@contextmanager
def storage_faults(folder: RunFolder) -> Iterator[None]:
    """A full disk or a lost database is a broken machine, not a crash."""
    try:
        yield
    except (OSError, sqlite3.Error, SQLAlchemyError, StorageInternalError) as error:
        raise BrokenSetupError(
            f"cannot read or save the study in {folder.path}: {_cause(error)}. "
            "Finished trials are kept: mend this, then run the same command again."
        ) from None
    except KeyError as error:
        if error.args != (_NO_RECORD,):
            raise
        raise BrokenSetupError(
            f"the study of {folder.path} was renamed or deleted while it was in use. "
            "If it was renamed, finished trials are kept: run the same command again."
        ) from None


def close(storage: BaseStorage) -> None:
    """Leaves study.db whole by itself, so that a copy of that one file holds every trial."""
    backend: Any = getattr(storage, "_backend", storage)  # behind Optuna's cache
    engine = backend.engine
    if engine.dialect.name == "sqlite":
        with suppress(SQLAlchemyError), engine.connect() as connection:
            connection.exec_driver_sql("PRAGMA wal_checkpoint(FULL)")
    engine.dispose()
