// The agent, the caller and the load of the tests on a node. It is small, since the node may be emulated.
//
//	agent serve HOST                answers on port 8080, and greets on 5432
//	agent call 'METHOD URL H:V'...  prints each outcome. The body of tcp://HOST:PORT is the server's greeting
//	agent load URL...               posts to each until it is stopped, and prints each outcome
//	agent probe                     fails unless the server in its pod is ready
//	agent stdio                     is an MCP server with the tool `look`
//
// It follows the proxy variables, except for a URL that starts with "direct:", which also gets a new connection.
// It exits at once on SIGTERM, as many agents do.
package main

import (
	"encoding/json"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"strings"
	"sync/atomic"
	"syscall"
	"time"
)

// What the agent saw of a request.
type seen struct {
	Pod    string `json:"pod"`
	Sender string `json:"sender"`
	User   string `json:"user"`
	Key    string `json:"key"`
}

// Status is 0 if no response came, and Body is then the reason.
type outcome struct {
	URL    string `json:"url"`
	Status int    `json:"status"`
	Body   string `json:"body"`
	Time   string `json:"time"`
}

func main() {
	stop := make(chan os.Signal, 1)
	signal.Notify(stop, syscall.SIGTERM)
	go func() { <-stop; os.Exit(0) }()

	switch arguments := os.Args[2:]; os.Args[1] {
	case "serve":
		go greet()
		serve(arguments[0])
	case "probe":
		if call("GET", "http://127.0.0.1:8080/ready").Status != http.StatusOK {
			os.Exit(1)
		}
	case "stdio":
		serveMCP()
	case "load":
		for _, url := range arguments {
			go load(url)
		}
		select {}
	case "call":
		for _, request := range arguments {
			words := strings.Fields(request)
			report(call(words[0], words[1], words[2:]...))
		}
	}
}

func report(value any) {
	json.NewEncoder(os.Stdout).Encode(value)
}

func serve(host string) {
	pod, _ := os.Hostname()
	// PUT /NAME/true or /NAME/false sets one.
	var unready, unhealthy, stalled atomic.Bool
	for name, flag := range map[string]*atomic.Bool{"unready": &unready, "unhealthy": &unhealthy, "stalled": &stalled} {
		http.HandleFunc("PUT /"+name+"/{state}", func(_ http.ResponseWriter, request *http.Request) {
			flag.Store(request.PathValue("state") == "true")
		})
	}
	for path, fails := range map[string]*atomic.Bool{"/ready": &unready, "/healthz": &unhealthy} {
		http.HandleFunc(path, func(response http.ResponseWriter, _ *http.Request) {
			if fails.Load() {
				response.WriteHeader(http.StatusServiceUnavailable)
			}
		})
	}
	http.HandleFunc("/", func(response http.ResponseWriter, request *http.Request) {
		takes, _ := time.ParseDuration(request.URL.Query().Get("takes"))
		time.Sleep(takes)
		for stalled.Load() {
			time.Sleep(time.Second)
		}
		header := request.Header.Get
		saw := seen{pod, header("envelope-sender"), header("envelope-user"), header("Idempotency-Key")}
		response.Header().Set("Content-Type", "application/json")
		json.NewEncoder(response).Encode(saw)
	})
	log.Fatal(http.ListenAndServe(host+":8080", nil))
}

func serveMCP() {
	pod, _ := os.Hostname()
	results := map[string]string{
		"initialize": `{"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "a", "version": "1"}}`,
		"ping":       `{}`,
		"tools/list": `{"tools": [{"name": "look", "inputSchema": {"type": "object"}}]}`,
		"tools/call": `{"content": [], "structuredContent": {"pod": "` + pod + `"}}`,
	}
	for input := json.NewDecoder(os.Stdin); ; {
		var request struct {
			ID     json.RawMessage
			Method string
		}
		if input.Decode(&request) != nil {
			return
		}
		if result, known := results[request.Method]; known {
			report(map[string]any{"jsonrpc": "2.0", "id": request.ID, "result": json.RawMessage(result)})
		} else if request.ID != nil {
			unknown := map[string]any{"code": -32601, "message": "no such method"}
			report(map[string]any{"jsonrpc": "2.0", "id": request.ID, "error": unknown})
		}
	}
}

// Speaks first, as the servers of MySQL and SMTP do.
func greet() {
	listener, err := net.Listen("tcp", ":5432")
	for err == nil {
		var connection net.Conn
		if connection, err = listener.Accept(); err == nil {
			connection.Write([]byte("hello"))
			connection.Close()
		}
	}
	log.Fatal(err)
}

// A POST is not sent twice, so no retry can hide a failure.
func load(url string) {
	for {
		report(call("POST", url))
		time.Sleep(200 * time.Millisecond)
	}
}

func call(method, url string, headers ...string) outcome {
	status, body, err := exchange(method, url, headers)
	if err != nil {
		status, body = 0, []byte(err.Error())
	}
	return outcome{url, status, string(body), time.Now().Format(time.TimeOnly)}
}

func exchange(method, url string, headers []string) (int, []byte, error) {
	if address, isTCP := strings.CutPrefix(url, "tcp://"); isTCP {
		connection, err := dialer.Dial("tcp", address)
		if err != nil {
			return 0, nil, err
		}
		connection.SetDeadline(time.Now().Add(30 * time.Second))
		greeting, err := io.ReadAll(connection)
		return http.StatusOK, greeting, err
	}
	transport := byProxy
	url, isDirect := strings.CutPrefix(url, "direct:")
	if isDirect {
		transport = direct
	}
	request, err := http.NewRequest(method, url, nil)
	if err != nil {
		return 0, nil, err
	}
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ":")
		request.Header.Set(name, value)
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return 0, nil, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	return response.StatusCode, body, err
}

var (
	dialer  = net.Dialer{Timeout: 20 * time.Second}
	byProxy = &http.Transport{DialContext: dialer.DialContext, Proxy: http.ProxyFromEnvironment}
	direct  = &http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}
)
