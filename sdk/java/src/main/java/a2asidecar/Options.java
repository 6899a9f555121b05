package a2asidecar;

import java.time.Duration;
import java.util.LinkedHashMap;
import java.util.Map;

/** The settings of one call. It is immutable: each method gives a changed copy. */
public final class Options {
    final Duration timeout;
    final Map<String, Object> header;
    /** Null for that of the message which is being handled. */
    final Map<String, String> trace;

    /** A timeout of 30 s, and the trace of the message that this thread is handling. */
    public Options() {
        this(Duration.ofSeconds(30), Map.of(), null);
    }

    private Options(Duration timeout, Map<String, Object> header, Map<String, String> trace) {
        this.timeout = timeout;
        this.header = header;
        this.trace = trace;
    }

    /** Sets the time to wait for the reply. */
    public Options withTimeout(Duration timeout) {
        if (timeout.toMillis() <= 0) {
            throw new IllegalArgumentException("the timeout must be at least 1 ms, not " + timeout);
        }
        return new Options(timeout, header, trace);
    }

    /** Sets a field of the envelope's header, such as {@code session_id}. */
    public Options withHeader(String field, Object value) {
        var fields = new LinkedHashMap<>(header);
        fields.put(field, value);
        return new Options(timeout, fields, trace);
    }

    /** Continues a {@link Message#trace}. */
    public Options withTrace(Map<String, String> trace) {
        return new Options(timeout, header, Map.copyOf(trace));
    }
}
