"""For the sweeps, which ignore warnings."""

import logging


class _RaiseFaults(logging.Handler):
    def emit(self, record):
        if record.exc_info:
            raise record.exc_info[1]


def raise_faults():
    """torchwick logs a fault of its own and carries on eagerly, which would pass for a match."""
    logger = logging.getLogger("torchwick")
    logger.setLevel(logging.INFO)
    logger.addHandler(_RaiseFaults())
