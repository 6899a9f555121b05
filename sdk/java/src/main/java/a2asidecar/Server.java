package a2asidecar;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpHandler;
import java.io.IOException;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** Answers what the sidecar delivers. */
final class Server implements HttpHandler {
    static final String MESSAGE_PATH = "/api/v1/message";
    static final List<String> TRACE_HEADERS = List.of("traceparent", "tracestate", "baggage");
    /** That of the message which is being handled. */
    static final ThreadLocal<Map<String, String>> TRACE = ThreadLocal.withInitial(Map::of);

    final Map<String, Handler> handlers = new ConcurrentHashMap<>();

    @Override
    public void handle(HttpExchange exchange) throws IOException {
        int status = 200;
        String reply;
        try {
            reply = run(read(exchange));
        } catch (Exception | Error cause) {
            CallException error = cause instanceof CallException typed ? typed : logged(cause);
            // 429, as a 503 would count toward the caller's breaker.
            status = error instanceof BusinessException ? 400 : error instanceof RetryableException ? 429 : 500;
            error.retryAfter().map(wait -> String.valueOf((wait.toMillis() + 999) / 1000))
                    .ifPresent(seconds -> exchange.getResponseHeaders().set("Retry-After", seconds));
            var problem = Map.of("code", String.valueOf(error.code()), "detail", error.detail());
            reply = reply("error", Map.of("error", problem));
        }
        try (exchange) {
            byte[] body = reply.getBytes(UTF_8);
            exchange.getResponseHeaders().set("Content-Type", "application/json");
            exchange.sendResponseHeaders(status, body.length);
            exchange.getResponseBody().write(body);
        }
    }

    private String run(Message message) throws Exception {
        String action = String.valueOf(message.header().get("action"));
        Handler handler = handlers.get(action);
        if (handler == null) {
            throw new BusinessException("unknown_action", "there is no handler for " + Json.write(action));
        }
        TRACE.set(message.trace());
        try {
            return reply("success", handler.handle(message));
        } finally {
            TRACE.remove();
        }
    }

    private static Message read(HttpExchange exchange) {
        var headers = exchange.getRequestHeaders();
        // A web page cannot send this type to another origin unasked.
        boolean isJson = String.valueOf(headers.getFirst("Content-Type")).startsWith("application/json");
        if (!isJson || !MESSAGE_PATH.equals(exchange.getRequestURI().getPath())) {
            throw new BusinessException("invalid_request", "this agent takes envelopes; set `app.speaks: envelope`");
        }
        Map<String, Object> document;
        try {
            document = Json.members(Json.parse(new String(exchange.getRequestBody().readAllBytes(), UTF_8)));
            if (!(document.get("header") instanceof Map)) throw new IllegalArgumentException("it has no header");
        } catch (IOException | IllegalArgumentException cause) {
            throw new BusinessException("invalid_envelope", "the envelope cannot be read: " + cause.getMessage());
        }
        var trace = new HashMap<String, String>();
        for (String name : TRACE_HEADERS) {
            if (headers.containsKey(name)) trace.put(name, String.join(",", headers.get(name)));
        }
        if (Json.members(document.get("trace")).get("trace_id") instanceof String id) trace.put("trace_id", id);
        return new Message(Json.members(document.get("header")), document.get("payload"), Map.copyOf(trace));
    }

    /** Never bare, or a payload that looks like an envelope would be taken apart. */
    private static String reply(String status, Object payload) {
        return "{\"header\":{\"status\":\"" + status + "\"},\"payload\":" + Json.write(payload) + "}";
    }

    private static CallException logged(Throwable cause) {
        System.getLogger("a2asidecar").log(System.Logger.Level.ERROR, "a handler failed", cause);
        return new SystemException("handler_failed", "the recipient's log has the cause");
    }
}
