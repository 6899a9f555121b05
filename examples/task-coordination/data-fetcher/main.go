// The data fetcher uses no SDK: it registers with its sidecar, and builds its envelopes by hand.
package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"
	"unicode/utf8"
)

const (
	self        = "agent://data-fetcher/v1"
	messagePath = "/api/v1/message"
	maxBody     = 4 << 20
)

type object = map[string]any

type task struct {
	ID     string `json:"task_id"`
	Action string `json:"action"`
	Params struct {
		URL string `json:"url"`
	} `json:"params"`
	// Where the result goes. Only run_task has these.
	ReplyTo   string `json:"reply_to"`
	RequestID string `json:"request_id"`
}

var client = &http.Client{Timeout: time.Minute}

func main() {
	log.SetFlags(0)
	log.SetPrefix("data-fetcher: ")
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	endpoint := "http://" + listener.Addr().String() + messagePath
	if err := post("/register", object{"agent_id": self, "endpoint": endpoint}, nil); err != nil {
		log.Fatal(err)
	}
	log.Printf("ready as process %d", os.Getpid())
	http.HandleFunc(messagePath, receive)
	log.Fatal(http.Serve(listener, nil))
}

func receive(w http.ResponseWriter, r *http.Request) {
	var envelope struct {
		Header struct {
			MessageID      string `json:"message_id"`
			Sender, Action string
			Redelivered    bool
		}
		Payload task
	}
	err := json.NewDecoder(r.Body).Decode(&envelope)
	header, t := envelope.Header, envelope.Payload
	switch {
	case err != nil:
		refuse(w, 400, "invalid_payload", err.Error())
	case t.Action != "fetch_data":
		refuse(w, 400, "unknown_action", "the task's action must be fetch_data")
	case header.Action == "dispatch_task":
		// Once the task is accepted, nobody sends it again. So it first goes on disk, as a message to this agent.
		t.ReplyTo, t.RequestID = header.Sender, header.MessageID
		err := send(r, object{"recipient": self, "action": "run_task", "message_id": t.RequestID + "/run"}, t)
		finish(w, "accepted", err)
	case header.Action == "run_task":
		// Until this is answered, a crash makes the sidecar deliver it again.
		log.Printf("running %q, redelivered: %t", t.ID, header.Redelivered)
		finish(w, "done", run(r, t))
	default:
		refuse(w, 400, "unknown_action", "the envelope's action must be dispatch_task")
	}
}

func run(r *http.Request, t task) error {
	result, err := fetch(r.Context(), t.Params.URL)
	if r.Context().Err() != nil {
		// The sidecar has stopped, which is no failure of the task.
		return r.Context().Err()
	}
	outcome := object{"task_id": t.ID, "status": "completed", "result": result, "error": nil}
	if err != nil {
		outcome["status"], outcome["error"] = "failed", err.Error()
	}
	header := object{"recipient": t.ReplyTo, "action": "task_completed", "correlation_id": t.RequestID}
	header["message_id"] = t.RequestID + "/completed"
	if err := send(r, header, outcome); err != errIDConflict {
		return err
	}
	// An earlier run stored another result before it crashed, and that one stands.
	return nil
}

func fetch(ctx context.Context, url string) (object, error) {
	request, err := http.NewRequestWithContext(ctx, "GET", url, nil)
	if err != nil {
		return nil, err
	}
	response, err := client.Do(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBody+1))
	switch {
	case err != nil:
		return nil, err
	case response.StatusCode >= 400:
		return nil, fmt.Errorf("the server answered %s", response.Status)
	case len(body) > maxBody:
		return nil, fmt.Errorf("the body is larger than %d MiB", maxBody>>20)
	}
	result := object{"bytes": len(body), "sha256": fmt.Sprintf("%x", sha256.Sum256(body))}
	result["content_type"] = response.Header.Get("Content-Type")
	if utf8.Valid(body) {
		result["text"] = string(body)
	}
	return result, nil
}

// send gives the sidecar a durable message, in the trace of the request that caused it.
func send(cause *http.Request, header object, payload any) error {
	header["requires_ack"] = true
	return post(messagePath, object{"header": header, "payload": payload}, cause.Header)
}

var errIDConflict = errors.New("the sidecar has another message with this id")

func post(path string, value object, trace http.Header) error {
	body, err := json.Marshal(value)
	if err != nil {
		return err
	}
	request, err := http.NewRequest("POST", os.Getenv("A2A_SIDECAR_URL")+path, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header = http.Header{
		"Content-Type": {"application/json"},
		"Traceparent":  trace["Traceparent"],
		"Tracestate":   trace["Tracestate"],
	}
	response, err := client.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	switch {
	case response.Header.Get("Sidecar-Error") == "id_conflict":
		return errIDConflict
	case response.StatusCode >= 300:
		return fmt.Errorf("the sidecar answered %s: %s", response.Status, answer)
	}
	return err
}

func finish(w http.ResponseWriter, status string, err error) {
	if err != nil {
		// The sidecar tries again after a 503.
		refuse(w, 503, "not_stored", err.Error())
		return
	}
	answer(w, 200, object{"status": status})
}

func refuse(w http.ResponseWriter, status int, code, detail string) {
	answer(w, status, object{"error": object{"code": code, "detail": detail}})
}

func answer(w http.ResponseWriter, status int, payload object) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	json.NewEncoder(w).Encode(payload)
}
