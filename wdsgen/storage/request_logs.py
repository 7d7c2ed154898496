"""Keeping secrets out of what HTTP libraries log about our requests. Their other records are left alone."""

import logging
from collections.abc import Callable
from contextvars import ContextVar

redactor: ContextVar[Callable[[str], str] | None] = ContextVar("redactor", default=None)
"""Removes secrets from a text. It is set only while one of our requests runs."""


def _redact_record(record: logging.LogRecord) -> bool:
    if redact := redactor.get():
        record.msg, record.args = redact(record.getMessage()), ()
    return True


for _name in ("urllib3.connectionpool", "urllib3.connection", "urllib3.poolmanager", "urllib3.util.retry"):
    logging.getLogger(_name).addFilter(_redact_record)
logging.getLogger("fsspec.http").addFilter(_redact_record)
