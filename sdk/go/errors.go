package sidecar

import (
	"cmp"
	"encoding/json"
	"time"
)

// A Class is a kind of failure. Test for one with [errors.Is].
type Class string

const (
	// ErrBusiness means that the request is wrong, and would fail again.
	ErrBusiness Class = "business"
	// ErrRetryable means that the recipient is busy.
	ErrRetryable Class = "retryable"
	// ErrSystem means that the recipient, or the way to it, is broken or too slow.
	ErrSystem Class = "system"
)

func (c Class) Error() string { return string(c) + " error" }

// An Error is a failed call. A handler returns one to answer with its Class, Code, Detail and RetryAfter.
type Error struct {
	Class      Class
	Code       string
	Detail     string
	RetryAfter time.Duration
	// Status is the HTTP status, if there was an answer.
	Status int
	// Delivered is "no" if the recipient cannot have seen the call, else "maybe".
	Delivered string
	// Payload is the whole payload of the answer.
	Payload json.RawMessage

	cause error
}

func (e *Error) Error() string {
	if e.Detail == "" {
		return e.Code
	}
	return e.Code + ": " + e.Detail
}

// Is reports whether target is the error's class.
func (e *Error) Is(target error) bool { return target == e.Class }

// Unwrap gives the local cause, such as [context.Canceled], if there is one.
func (e *Error) Unwrap() error { return e.cause }

func failure(code, detail string, cause error) *Error {
	return &Error{Class: ErrSystem, Code: code, Detail: detail, Delivered: "maybe", cause: cause}
}

func fromSidecar(problem json.RawMessage, retryAfter time.Duration) *Error {
	e := failure("invalid_reply", "", nil)
	e.cause = json.Unmarshal(problem, e)
	e.RetryAfter, e.Payload = retryAfter, json.RawMessage(`{"error":`+string(problem)+`}`)
	return e
}

// The class goes by the status alone, as the payload may be another call's error.
func fromAgent(status int, payload json.RawMessage, retryAfter time.Duration) *Error {
	e := &Error{Class: ErrBusiness, RetryAfter: retryAfter, Status: status, Delivered: "maybe", Payload: payload}
	if status == 408 || status == 429 || status == 503 {
		e.Class = ErrRetryable
	} else if status >= 500 {
		e.Class = ErrSystem
	}
	// A payload of another shape leaves these empty.
	var members struct{ Error struct{ Code, Detail string } }
	var text struct{ Error string }
	_, _ = json.Unmarshal(payload, &members), json.Unmarshal(payload, &text)
	e.Code, e.Detail = cmp.Or(members.Error.Code, "agent_error"), cmp.Or(members.Error.Detail, text.Error)
	return e
}
