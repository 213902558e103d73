"""The gRPC transport. protocol/SPEC.md in the repository describes what goes over the wire."""

import os

# gRPC's core would print a line for each failed handshake, which any stranger can cause.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
