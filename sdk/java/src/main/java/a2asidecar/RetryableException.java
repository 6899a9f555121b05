package a2asidecar;

import java.time.Duration;

/** The recipient is busy. */
public final class RetryableException extends CallException {
    private static final long serialVersionUID = 1;

    /** {@code retryAfter} may be null. */
    public RetryableException(String code, String detail, Duration retryAfter) {
        super(code, detail, retryAfter);
    }
}
