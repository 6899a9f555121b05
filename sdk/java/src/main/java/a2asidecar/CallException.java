package a2asidecar;

import java.time.Duration;
import java.util.Map;
import java.util.Optional;

/** A call failed. A handler throws one of the subclasses to answer with that class of error. */
public abstract sealed class CallException extends RuntimeException
        permits BusinessException, RetryableException, SystemException {
    private static final long serialVersionUID = 1;

    private final String code;
    private final String detail;
    private final Duration retryAfter;
    private int status;
    private String delivered = "maybe";
    private transient Object payload;

    CallException(String code, String detail, Duration retryAfter) {
        super(detail == null || detail.isEmpty() ? code : code + ": " + detail);
        this.code = code;
        this.detail = detail == null ? "" : detail;
        this.retryAfter = retryAfter;
    }

    /** The cause as a word, such as {@code timeout}. */
    public String code() {
        return code;
    }

    /** The cause as a sentence. */
    public String detail() {
        return detail;
    }

    /** How long a busy recipient asks its callers to wait. */
    public Optional<Duration> retryAfter() {
        return Optional.ofNullable(retryAfter);
    }

    /** The HTTP status, or 0 if there was no answer. */
    public int status() {
        return status;
    }

    /** {@code no} if the recipient cannot have seen the call, else {@code maybe}. */
    public String delivered() {
        return delivered;
    }

    /** The whole payload of the answer. */
    public Object payload() {
        return payload;
    }

    CallException with(int status, String delivered, Object payload) {
        this.status = status;
        this.delivered = delivered;
        this.payload = payload;
        return this;
    }

    static CallException fromSidecar(Map<String, Object> problem, Duration retryAfter) {
        int status = ((Number) problem.get("status")).intValue();
        return of((String) problem.get("class"), problem, retryAfter)
                .with(status, (String) problem.get("delivered"), Map.of("error", problem));
    }

    /** The class goes by the status alone, as the payload may be another call's error. */
    static CallException fromAgent(int status, Object payload, Duration retryAfter) {
        boolean isBusy = status == 408 || status == 429 || status == 503;
        Object error = Json.members(payload).get("error");
        Map<String, Object> problem = error instanceof String ? Map.of("detail", error) : Json.members(error);
        return of(isBusy ? "retryable" : status >= 500 ? "system" : "business", problem, retryAfter)
                .with(status, "maybe", payload);
    }

    private static CallException of(String kind, Map<String, Object> problem, Duration retryAfter) {
        String code = problem.get("code") instanceof String text ? text : "agent_error";
        String detail = problem.get("detail") instanceof String text ? text : "";
        return switch (kind) {
            case "business" -> new BusinessException(code, detail);
            case "retryable" -> new RetryableException(code, detail, retryAfter);
            default -> new SystemException(code, detail);
        };
    }
}
