package a2asidecar;

/** The recipient, or the way to it, is broken or too slow. */
public final class SystemException extends CallException {
    private static final long serialVersionUID = 1;

    public SystemException(String code, String detail) {
        super(code, detail, null);
    }
}
