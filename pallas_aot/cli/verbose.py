"""The `--verbose` option, which shows pallas-aot's log records beside a command's progress."""

import contextlib
import logging
from collections.abc import Callable, Iterator


class _CallbackHandler(logging.Handler):
    def __init__(self, print_message: Callable[[str], None]) -> None:
        super().__init__()
        self._print_message = print_message

    def emit(self, record: logging.LogRecord) -> None:
        self._print_message(self.format(record))


@contextlib.contextmanager
def forward_log_records(print_message: Callable[[str], None]) -> Iterator[None]:
    """Pass the text of each pallas-aot record of level INFO or higher to `print_message`, inside the block."""
    logger = logging.getLogger("pallas_aot")
    handler = _CallbackHandler(print_message)
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(previous_level)
