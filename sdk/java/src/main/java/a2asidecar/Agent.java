package a2asidecar;

import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.net.ConnectException;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.net.http.HttpTimeoutException;
import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Executor;
import java.util.concurrent.SynchronousQueue;
import java.util.concurrent.ThreadPoolExecutor;
import java.util.concurrent.TimeUnit;
import java.util.function.BiConsumer;

/** A program's side of its sidecar: calls out, and handlers for calls in. Safe to share among threads. */
public final class Agent {
    /** Lets the sidecar's own timeout come first, as that knows whether the call was delivered. */
    private static final Duration GRACE = Duration.ofSeconds(2);

    private final URI url;
    private final Server server = new Server();
    private final HttpClient client =
            HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).proxy(HttpClient.Builder.NO_PROXY).build();
    /** A busy thread keeps the program running until its callback is done, and an idle one soon ends. */
    private final Executor threads =
            new ThreadPoolExecutor(0, Integer.MAX_VALUE, 1, TimeUnit.SECONDS, new SynchronousQueue<>());

    /** Uses the sidecar at {@code $A2A_SIDECAR_URL}. */
    public Agent() {
        this(Optional.ofNullable(System.getenv("A2A_SIDECAR_URL")).filter(url -> !url.isEmpty())
                .orElse("http://127.0.0.1:15001"));
    }

    /** Uses the sidecar at {@code url}. */
    public Agent(String url) {
        if (!url.regionMatches(true, 0, "http://", 0, 7)) {
            throw new IllegalArgumentException("the sidecar's URL must be http://HOST:PORT, not " + url);
        }
        this.url = URI.create(url);
    }

    /** Sets the function that gets this action's messages. */
    public void handle(String action, Handler handler) {
        server.handlers.put(action, handler);
    }

    /** Serves the handlers on loopback, each call on a thread, until the server is stopped. */
    public HttpServer listen(int port) throws IOException {
        // Without it each reply waits for a delayed TCP acknowledgement. The JDK has no other switch.
        System.getProperties().putIfAbsent("sun.net.httpserver.nodelay", "true");
        HttpServer http = HttpServer.create(new InetSocketAddress("127.0.0.1", port), 1024);
        http.createContext("/", server);
        http.setExecutor(threads);
        http.start();
        return http;
    }

    /** Gives the reply within 30 s, or throws a {@link CallException}. */
    public Message sendRequest(String target, String action, Object payload) {
        return sendRequest(target, action, payload, new Options());
    }

    /** Gives the reply, or throws a {@link CallException}. */
    public Message sendRequest(String target, String action, Object payload, Options options) {
        return call(request(target, action, payload, options), options.timeout);
    }

    /** Returns at once. Within 30 s, another thread calls {@code callback} with the reply or the error. */
    public void sendRequest(String target, String action, Object payload, BiConsumer<Message, CallException> callback) {
        sendRequest(target, action, payload, callback, new Options());
    }

    /** Returns at once. Another thread calls {@code callback} once, with the reply or the error. */
    public void sendRequest(String target, String action, Object payload,
            BiConsumer<Message, CallException> callback, Options options) {
        HttpRequest.Builder request = request(target, action, payload, options);
        Map<String, String> trace = Server.TRACE.get();
        threads.execute(() -> {
            Server.TRACE.set(trace);
            Message reply;
            try {
                reply = call(request, options.timeout);
            } catch (CallException error) {
                callback.accept(null, error);
                return;
            }
            callback.accept(reply, null);
        });
    }

    /** Sends a durable message, and gives its id once the sidecar has it on disk. */
    public String sendMessage(String target, String action, Object payload) {
        return sendMessage(target, action, payload, new Options());
    }

    /** Sends a durable message, and gives its id once the sidecar has it on disk. */
    public String sendMessage(String target, String action, Object payload, Options options) {
        return store(target, payload, options.withHeader("action", action));
    }

    /** Like {@code sendMessage}, to each subscriber of "a/b" or "topic://a/b". The action is "a_b". */
    public String publishEvent(String topic, Object event) {
        return publishEvent(topic, event, new Options());
    }

    /** Like {@code sendMessage}, to each subscriber of "a/b" or "topic://a/b". The action is "a_b". */
    public String publishEvent(String topic, Object event, Options options) {
        return store(topic.contains("://") ? topic : "topic://" + topic, event, options);
    }

    private String store(String target, Object payload, Options options) {
        Answer receipt = exchange(post(target, payload, options.withHeader("requires_ack", true)), options.timeout);
        return (String) reply(receipt.status, receipt.body, null).header().get("correlation_id");
    }

    private HttpRequest.Builder request(String target, String action, Object payload, Options options) {
        long millis = options.timeout.toMillis();
        return post(target, payload, options.withHeader("action", action).withHeader("timeout_ms", millis));
    }

    private HttpRequest.Builder post(String target, Object payload, Options options) {
        Map<String, String> trace = options.trace == null ? Server.TRACE.get() : options.trace;
        var document = new LinkedHashMap<String, Object>();
        document.put("header", options.withHeader("recipient", target).header);
        document.put("payload", payload);
        document.put("trace", Map.of("trace_id", trace.getOrDefault("trace_id", "")));
        var request = HttpRequest.newBuilder(url.resolve(Server.MESSAGE_PATH));
        request.header("Content-Type", "application/json");
        Server.TRACE_HEADERS.stream().filter(trace::containsKey).forEach(name -> request.header(name, trace.get(name)));
        return request.POST(HttpRequest.BodyPublishers.ofString(Json.write(document)));
    }

    private Message call(HttpRequest.Builder request, Duration timeout) {
        long start = System.nanoTime();
        Answer answer = exchange(request, timeout);
        String location = answer.location;
        if (answer.status != 202 || !location.startsWith(Server.MESSAGE_PATH + "s/")) {
            return reply(answer.status, answer.body, answer.retryAfter);
        }
        // The sidecar has stored the request, and keeps its reply for us.
        for (Duration left; (left = timeout.minusNanos(System.nanoTime() - start)).toMillis() > 0; ) {
            String wait = (location.contains("?") ? "&" : "?") + "wait=" + left.toMillis() + "ms";
            Map<String, Object> status = exchange(HttpRequest.newBuilder(url.resolve(location + wait)), left).body;
            String state = String.valueOf(status.get("state"));
            if (state.equals("completed")) {
                int code = status.get("reply_status") instanceof Long number ? number.intValue() : 200;
                return reply(code, Json.members(status.get("reply")), null);
            }
            if (state.equals("dead") && status.containsKey("error")) {
                throw CallException.fromSidecar(Json.members(status.get("error")), null);
            }
            if (state.equals("dead") || state.equals("cancelled")) {
                throw new BusinessException(state, "see " + location);
            }
        }
        throw new SystemException("timeout", "there is no reply yet, and the sidecar goes on trying; see " + location);
    }

    private record Answer(int status, Map<String, Object> body, String location, Duration retryAfter) {}

    private Answer exchange(HttpRequest.Builder builder, Duration timeout) {
        HttpRequest request = builder.timeout(timeout.plus(GRACE)).build();
        boolean isPost = request.bodyPublisher().isPresent();
        HttpResponse<String> response;
        try {
            response = client.send(request, HttpResponse.BodyHandlers.ofString());
        } catch (InterruptedException cause) {
            Thread.currentThread().interrupt();
            throw new SystemException("cancelled", "the thread was interrupted");
        } catch (IOException cause) {
            String code = cause instanceof HttpTimeoutException ? "timeout" : "sidecar_unreachable";
            var error = new SystemException(code, "the sidecar at " + url + ": " + cause);
            error.initCause(cause);
            throw error.with(0, isPost && cause instanceof ConnectException ? "no" : "maybe", null);
        }
        var headers = response.headers();
        Duration retryAfter = headers.firstValue("Retry-After").filter(seconds -> seconds.matches("\\d{1,9}"))
                .map(seconds -> Duration.ofSeconds(Long.parseLong(seconds))).orElse(null);
        try {
            Map<String, Object> body = Json.members(Json.parse(response.body()));
            if (headers.firstValue("Sidecar-Error").isPresent()) {
                Object problem = Json.members(body.get("payload")).getOrDefault("error", body);
                throw CallException.fromSidecar(Json.members(problem), retryAfter);
            }
            if (!body.containsKey(isPost ? "header" : "state")) {
                throw new IllegalArgumentException("it is no sidecar's");
            }
            return new Answer(response.statusCode(), body, headers.firstValue("Location").orElse(""), retryAfter);
        } catch (IllegalArgumentException cause) {
            String detail = "the answer from " + url + " cannot be read: " + cause.getMessage();
            throw new SystemException("invalid_reply", detail);
        }
    }

    private static Message reply(int status, Map<String, Object> document, Duration retryAfter) {
        var reply = new Message(Json.members(document.get("header")), document.get("payload"), Map.of());
        if (status >= 400 || "error".equals(reply.header().get("status"))) {
            throw CallException.fromAgent(status, reply.payload(), retryAfter);
        }
        return reply;
    }
}
