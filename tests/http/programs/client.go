// The client of the matrix for Go's net/http; see clients.py.
package main

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"strconv"
	"strings"
)

func call(method, url string, size int) string {
	var body io.Reader = strings.NewReader(strings.Repeat("x", max(size, -size)))
	if size < 0 {
		body = io.NopCloser(body)
	}
	request, err := http.NewRequest(method, url, body)
	if err != nil {
		return "failed"
	}
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return "failed"
	}
	defer response.Body.Close()
	line, err := bufio.NewReader(response.Body).ReadString('\n')
	if err != nil && err != io.EOF {
		return "failed"
	}
	cookies := strings.Join(response.Header.Values("Set-Cookie"), ",")
	return fmt.Sprintf("%d|%s|%s", response.StatusCode, cookies, strings.TrimSpace(line))
}

func main() {
	for _, step := range os.Args[1:] {
		words := strings.Fields(step)
		size, _ := strconv.Atoi(words[2])
		fmt.Println(call(words[0], words[1], size))
	}
}
