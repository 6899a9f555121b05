// The yardstick for brokers: requests and replies over JetStream with nothing around them.
//
// As with sidecars, 64 senders each await the confirmation of a request. A worker acknowledges a request once its
// reply is confirmed, and the sender acknowledges the reply. It speaks the protocol itself, so it needs no module.
//
//	bare_nats HOST:PORT PREFETCH MESSAGES BODY
package main

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"
)

const senders = 64

type client struct {
	in  *bufio.Reader
	out *bufio.Writer
	// What to do when the answer with each number comes.
	waiting map[string]func()
	asked   int
}

// Writes leave together, whenever all that has arrived is handled.
type flushing struct {
	net.Conn
	out *bufio.Writer
}

func (f flushing) Read(into []byte) (int, error) {
	check(f.out.Flush())
	return f.Conn.Read(into)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func number(text string) int {
	value, err := strconv.Atoi(text)
	check(err)
	return value
}

func (c *client) publish(subject, replyTo, body string) {
	fmt.Fprintf(c.out, "PUB %s %s %d\r\n%s\r\n", subject, replyTo, len(body), body)
}

func (c *client) request(subject, body string, then func()) {
	c.asked++
	inbox := "answer." + strconv.Itoa(c.asked)
	c.waiting[inbox] = then
	c.publish(subject, inbox, body)
}

// Gives the next message's subject and reply subject, once it has handled the answers before it.
func (c *client) next() (string, string) {
	for {
		line, err := c.in.ReadString('\n')
		check(err)
		words := strings.Fields(line)
		switch words[0] {
		case "PING":
			c.out.WriteString("PONG\r\n")
		case "-ERR":
			log.Fatal(line)
		case "MSG":
			body := make([]byte, number(words[len(words)-1])+2)
			_, err := io.ReadFull(c.in, body)
			check(err)
			then, isAnswer := c.waiting[words[1]]
			if !isAnswer {
				return words[1], words[3]
			} else if strings.Contains(string(body), `"error"`) {
				log.Fatal(string(body))
			}
			delete(c.waiting, words[1])
			then()
		}
	}
}

func main() {
	prefetch, messages, body := number(os.Args[2]), number(os.Args[3]), os.Args[4]
	connection, err := net.Dial("tcp", os.Args[1])
	check(err)
	out := bufio.NewWriterSize(connection, 1<<16)
	c := client{bufio.NewReaderSize(flushing{connection, out}, 1<<16), out, map[string]func(){}, 0}
	out.WriteString("CONNECT {\"verbose\":false}\r\nSUB answer.* 1\r\nSUB pulled 2\r\n")

	queue := "bare" + strconv.Itoa(os.Getpid())
	requests, replies, settled := queue+"requests", queue+"replies", map[string]int{}
	pull := func(name string, batch int) {
		c.publish("$JS.API.CONSUMER.MSG.NEXT."+name+".reader", "pulled", strconv.Itoa(batch))
	}
	acknowledge := func(name, receipt string) {
		c.publish(receipt, "", "")
		if settled[name]++; settled[name]%(prefetch/2) == 0 {
			pull(name, prefetch/2)
		}
	}
	open := func(name string, then func()) {
		stream := fmt.Sprintf(`{"name":%q,"retention":"workqueue","storage":"file"}`, name)
		reader := fmt.Sprintf(`{"stream_name":%q,"config":{"durable_name":"reader","ack_policy":"explicit"}}`, name)
		c.request("$JS.API.STREAM.CREATE."+name, stream, func() {
			c.request("$JS.API.CONSUMER.DURABLE.CREATE."+name+".reader", reader, func() { pull(name, prefetch); then() })
		})
	}

	var start time.Time
	var send func()
	unsent := messages
	send = func() {
		if unsent--; unsent >= 0 {
			c.request(requests, body, send)
		}
	}
	open(replies, func() {
		open(requests, func() {
			start = time.Now()
			for range [senders]struct{}{} {
				send()
			}
		})
	})
	for settled[replies] < messages {
		if subject, receipt := c.next(); subject == requests {
			c.request(replies, body, func() { acknowledge(requests, receipt) })
		} else {
			acknowledge(replies, receipt)
		}
	}
	check(out.Flush())
	fmt.Println(float64(messages) / time.Since(start).Seconds())
}
