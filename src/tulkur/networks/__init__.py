"""The networks, each written once against the `Ops` protocol.

Importing the package registers the built-in network types.
"""

from tulkur.networks import rnn, tagger, transformer  # noqa: F401
