"""Send and handle envelopes through an a2a-sidecar, which does the retrying, breaking and balancing."""

from ._agent import Agent
from ._errors import BusinessError, CallError, RetryableError, SystemFailure
from ._message import Message

__all__ = ["Agent", "BusinessError", "CallError", "Message", "RetryableError", "SystemFailure"]
