"""The version that all our packages share."""

VERSION = "0.35.0"

__version__ = VERSION
__version_tuple__ = tuple(int(part) for part in VERSION.split("."))
