"""One error type for each class of failure."""

from typing import Any


class CallError(Exception):
    """A call failed. A handler raises one of the subclasses to answer with that class of error."""

    status: int | None = None
    """The HTTP status, if there was an answer."""
    delivered: str = "maybe"
    """`no` if the recipient cannot have seen the call."""
    payload: Any = None
    """The whole payload of the answer."""

    def __init__(self, code: str, detail: str = "", retry_after: int | None = None) -> None:
        super().__init__(code, detail)
        self.code, self.detail, self.retry_after = code, detail, retry_after

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}" if self.detail else self.code


class BusinessError(CallError):
    """The request is wrong, and would fail again."""


class RetryableError(CallError):
    """The recipient is busy. `retry_after` is in seconds."""


class SystemFailure(CallError):
    """The recipient, or the way to it, is broken or too slow."""


def from_sidecar(problem: dict[str, Any], retry_after: int | None = None) -> CallError:
    kind = {"business": BusinessError, "retryable": RetryableError}.get(problem["class"], SystemFailure)
    error = kind(problem["code"], problem["detail"], retry_after)
    error.status, error.delivered, error.payload = problem["status"], problem["delivered"], {"error": problem}
    return error


def from_agent(status: int, payload: Any, retry_after: int | None = None) -> CallError:
    """The class goes by the status alone, as the payload may be another call's error."""
    kind = RetryableError if status in (408, 429, 503) else SystemFailure if status >= 500 else BusinessError
    problem = payload.get("error") if isinstance(payload, dict) else None
    members = problem if isinstance(problem, dict) else {"detail": problem}
    texts = {key: value for key, value in members.items() if isinstance(value, str)}
    error = kind(texts.get("code", "agent_error"), texts.get("detail", ""), retry_after)
    error.status, error.payload = status, payload
    return error
