"""The gRPC transport. protocol/SPEC.md in the repository describes what goes over the wire."""

import os

# gRPC's core would print a line for each failed handshake, which any stranger can cause.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
# A data loader forks workers that never use gRPC. Its fork handlers would pause this node's calls
# for each of them, and start its threads anew in a child that shares the node's sockets.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
