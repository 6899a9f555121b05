"""Starts the real binary and small agents on loopback, and stops them again."""

from .agent import Agent, Reply, Request
from .client import Response, fetch
from .link import Link
from .mesh import BINARY, ROOT, Mesh, Sidecar, frozen
from .wait import free_port, listening, program, wait_for

__all__ = [
    "BINARY",
    "ROOT",
    "Agent",
    "Link",
    "Mesh",
    "Reply",
    "Request",
    "Response",
    "Sidecar",
    "fetch",
    "free_port",
    "frozen",
    "listening",
    "program",
    "wait_for",
]
