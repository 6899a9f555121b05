// Package sidecar sends and handles envelopes through an a2a-sidecar, which does the retrying, breaking and balancing.
package sidecar

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"os"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

// For a context that has no deadline.
const defaultTimeout = 30 * time.Second

// The default transport would follow HTTP_PROXY, and keep only two connections.
var client = &http.Client{
	Transport:     &http.Transport{MaxIdleConnsPerHost: 256, IdleConnTimeout: 90 * time.Second},
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// An Agent is a program's side of its sidecar. The zero value is ready, and safe for concurrent use.
type Agent struct {
	// URL is the sidecar's, by default $A2A_SIDECAR_URL.
	URL string

	handlers sync.Map
}

// SendRequest gives the reply or an [*Error]. The timeout is the context's deadline, or else 30 s.
func (a *Agent) SendRequest(ctx context.Context, target, action string, payload any, header ...Header) (*Message, error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	deadline, _ := ctx.Deadline()
	left := func() int64 { return max(1, time.Until(deadline).Milliseconds()) }
	got, err := a.post(ctx, payload, header, Header{"recipient": target, "action": action, "timeout_ms": left()})
	if err != nil {
		return nil, err
	}
	location := got.location
	if got.status != http.StatusAccepted || !strings.HasPrefix(location, messagePath+"s/") {
		return toReply(got.status, &got.Message, got.retryAfter)
	}
	// The sidecar has stored the request, and keeps its reply for us.
	separator := "?"
	if strings.Contains(location, "?") {
		separator = "&"
	}
	for {
		got, err := a.exchange(ctx, http.MethodGet, fmt.Sprintf("%s%swait=%dms", location, separator, left()+1), nil)
		switch {
		case err != nil:
			return nil, err
		case got.State == "completed":
			return toReply(got.ReplyStatus, &got.Reply, 0)
		case got.State == "dead" && got.Error != nil:
			return nil, fromSidecar(got.Error, 0)
		case got.State == "dead" || got.State == "cancelled":
			return nil, refusal(got.State, "see "+location)
		}
	}
}

// SendRequestAsync runs [Agent.SendRequest] in a goroutine, and calls callback once with its result.
// A handler's context ends with the handler, so give a call that outlives it [context.WithoutCancel].
func (a *Agent) SendRequestAsync(
	ctx context.Context, target, action string, payload any, callback func(*Message, error), header ...Header,
) {
	go func() { callback(a.SendRequest(ctx, target, action, payload, header...)) }()
}

// SendMessage sends a durable message, and gives its id once the sidecar has it on disk.
func (a *Agent) SendMessage(ctx context.Context, target, action string, payload any, header ...Header) (string, error) {
	return a.store(ctx, payload, header, Header{"recipient": target, "action": action})
}

// PublishEvent is like [Agent.SendMessage], to each subscriber of "a/b" or "topic://a/b". The action is "a_b".
func (a *Agent) PublishEvent(ctx context.Context, topic string, event any, header ...Header) (string, error) {
	if !strings.Contains(topic, "://") {
		topic = "topic://" + topic
	}
	return a.store(ctx, event, header, Header{"recipient": topic})
}

func (a *Agent) store(ctx context.Context, payload any, given []Header, own Header) (string, error) {
	ctx, cancel := withDeadline(ctx)
	defer cancel()
	own["requires_ack"] = true
	got, err := a.post(ctx, payload, given, own)
	if err != nil {
		return "", err
	}
	_, err = toReply(got.status, &got.Message, 0)
	return got.Header.Get("correlation_id"), err
}

func (a *Agent) post(ctx context.Context, payload any, given []Header, own Header) (*answer, error) {
	header := Header{}
	for _, fields := range given {
		maps.Copy(header, fields)
	}
	maps.Copy(header, own)
	ids := Trace{"trace_id": traceOf(ctx)["trace_id"]}
	body, err := encode(map[string]any{"header": header, "payload": payload, "trace": ids})
	if err != nil {
		return nil, &Error{Class: ErrBusiness, Code: "invalid_payload", Detail: err.Error(), Delivered: "no", cause: err}
	}
	return a.exchange(ctx, http.MethodPost, messagePath, body)
}

// An answer is a response envelope, or a durable message's status.
type answer struct {
	Message
	State       string
	Reply       Message
	ReplyStatus int `json:"reply_status"`
	Error       json.RawMessage

	status     int
	location   string
	retryAfter time.Duration
}

func (a *Agent) exchange(ctx context.Context, method, path string, body []byte) (*answer, error) {
	url := strings.TrimSuffix(cmp.Or(a.URL, os.Getenv("A2A_SIDECAR_URL"), "http://127.0.0.1:15001"), "/")
	response, content, err := fetch(ctx, method, url+path, body)
	if err != nil {
		e := failure("sidecar_unreachable", fmt.Sprintf("the sidecar at %s: %v", url, err), err)
		switch {
		case errors.Is(err, context.DeadlineExceeded):
			e.Code = "timeout"
		case errors.Is(err, context.Canceled):
			e.Code = "cancelled"
		case body != nil && errors.Is(err, syscall.ECONNREFUSED):
			e.Delivered = "no"
		}
		return nil, e
	}
	got := &answer{status: response.StatusCode, location: response.Header.Get("Location")}
	if seconds, err := strconv.ParseUint(response.Header.Get("Retry-After"), 10, 32); err == nil {
		got.retryAfter = time.Duration(seconds) * time.Second
	}
	err = decode(content, got)
	if response.Header.Get("Sidecar-Error") != "" {
		// It is inside an envelope only if one was sent.
		payload := struct{ Error json.RawMessage }{content}
		_ = got.Decode(&payload)
		return nil, fromSidecar(payload.Error, got.retryAfter)
	}
	if err == nil && got.Header == nil && got.State == "" {
		err = errors.New("it is no sidecar's")
	}
	if err != nil {
		return nil, failure("invalid_reply", fmt.Sprintf("the answer from %s cannot be read: %v", url, err), err)
	}
	return got, nil
}

func fetch(ctx context.Context, method, url string, body []byte) (*http.Response, []byte, error) {
	request, err := http.NewRequestWithContext(ctx, method, url, bytes.NewReader(body))
	if err != nil {
		return nil, nil, err
	}
	request.Header.Set("Content-Type", "application/json")
	for _, name := range traceHeaders {
		if value := traceOf(ctx)[name]; value != "" {
			request.Header.Set(name, value)
		}
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, nil, err
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	return response, content, err
}

func withDeadline(ctx context.Context) (context.Context, context.CancelFunc) {
	if _, ok := ctx.Deadline(); ok {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, defaultTimeout)
}

func toReply(status int, reply *Message, retryAfter time.Duration) (*Message, error) {
	if status >= 400 || reply.Header.Get("status") == "error" {
		return nil, fromAgent(status, reply.Payload, retryAfter)
	}
	return reply, nil
}
