"""A graph pickles as the data that a file would hold, which `exporting` knows. Both names are fetched on first use."""

from torchwick.host.importing import LazyNames

__getattr__ = LazyNames(globals(), dict.fromkeys(["reduced", "_restored"], "torchwick.exporting.saving.pickling"))
