package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"runtime/debug"
	"strings"
	"time"
)

// A Handler returns the reply's payload. Its context has the trace, and ends if the caller hangs up.
type Handler func(ctx context.Context, message *Message) (any, error)

// Handle sets the function that gets this action's messages.
func (a *Agent) Handle(action string, handler Handler) { a.handlers.Store(action, handler) }

// ListenAndServe serves the handlers on loopback. An Agent is also an [http.Handler] for a server of your own.
func (a *Agent) ListenAndServe(port int) error {
	return http.ListenAndServe(fmt.Sprintf("127.0.0.1:%d", port), a)
}

// ServeHTTP answers a message from the sidecar.
func (a *Agent) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "application/json")
	reply, err := a.run(r)
	if err != nil {
		var e *Error
		if !errors.As(err, &e) {
			log.Print("a handler failed: ", err)
			e = failure("handler_failed", "the recipient's log has the cause", nil)
		}
		if e.RetryAfter > 0 {
			w.Header().Set("Retry-After", fmt.Sprint(int64((e.RetryAfter+time.Second-1)/time.Second)))
		}
		switch e.Class {
		case ErrBusiness:
			w.WriteHeader(http.StatusBadRequest)
		case ErrRetryable:
			// A 503 would count toward the caller's breaker.
			w.WriteHeader(http.StatusTooManyRequests)
		default:
			w.WriteHeader(http.StatusInternalServerError)
		}
		reply, _ = replyWith("error", map[string]any{"error": map[string]string{"code": e.Code, "detail": e.Detail}})
	}
	// This fails only if the sidecar has cancelled the call.
	_, _ = w.Write(reply)
}

func (a *Agent) run(r *http.Request) (reply []byte, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("panic: %v\n%s", cause, debug.Stack())
		}
	}()
	message, err := read(r)
	if err != nil {
		return nil, err
	}
	action := message.Header.Get("action")
	handler, ok := a.handlers.Load(action)
	if !ok {
		return nil, refusal("unknown_action", fmt.Sprintf("there is no handler for %q", action))
	}
	payload, err := handler.(Handler)(WithTrace(r.Context(), message.Trace), message)
	if err != nil {
		return nil, err
	}
	return replyWith("success", payload)
}

func read(r *http.Request) (*Message, error) {
	// A web page cannot send this type to another origin unasked.
	if r.URL.Path != messagePath || !strings.HasPrefix(r.Header.Get("Content-Type"), "application/json") {
		return nil, refusal("invalid_request", "this agent takes envelopes; set `app.speaks: envelope`")
	}
	var document struct {
		Message
		IDs Header `json:"trace"`
	}
	content, err := io.ReadAll(r.Body)
	if err == nil {
		err = decode(content, &document)
	}
	if err == nil && document.Header == nil {
		err = errors.New("it has no header")
	}
	if err != nil {
		return nil, refusal("invalid_envelope", "the envelope cannot be read: "+err.Error())
	}
	document.Trace = Trace{}
	for _, name := range traceHeaders {
		if values := r.Header.Values(name); len(values) > 0 {
			document.Trace[name] = strings.Join(values, ",")
		}
	}
	if id := document.IDs.Get("trace_id"); id != "" {
		document.Trace["trace_id"] = id
	}
	return &document.Message, nil
}

// A reply is never bare, or a payload that looks like an envelope would be taken apart.
func replyWith(status string, payload any) ([]byte, error) {
	return encode(map[string]any{"header": Header{"status": status}, "payload": payload})
}

func refusal(code, detail string) *Error {
	return &Error{Class: ErrBusiness, Code: code, Detail: detail, Delivered: "maybe"}
}
