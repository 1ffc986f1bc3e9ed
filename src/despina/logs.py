"""One format for the logs of all processes."""

import logging


def configure_logging(level: int, file: str | None, source: str = "despina") -> None:
    """To standard error, unless a file is named."""
    form = f"%(asctime)s %(levelname)s {source.replace('%', '%%')}: %(message)s"
    logging.basicConfig(format=form, filename=file, force=True)
    logging.getLogger("despina").setLevel(level)


def current_logging() -> tuple[int, str | None]:
    """The arguments with which another process would log as this one does."""
    files = [getattr(handler, "baseFilename", None) for handler in logging.getLogger().handlers]
    return logging.getLogger("despina").getEffectiveLevel(), next(filter(None, files), None)
