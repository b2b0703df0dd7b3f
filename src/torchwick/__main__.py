"""`python -m torchwick`."""

from torchwick.report.command import main

if __name__ == "__main__":
    raise SystemExit(main())
