__version__ = "0.2.0"

RELEASES_OF_EARLIER_PROTOCOLS = ("0.1.0",)
OTHER_RELEASE = "other_release"
"""The code of the problem that the service gives a worker whose protocol it does not speak."""
