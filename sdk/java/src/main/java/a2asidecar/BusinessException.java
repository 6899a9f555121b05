package a2asidecar;

/** The request is wrong, and would fail again. */
public final class BusinessException extends CallException {
    private static final long serialVersionUID = 1;

    public BusinessException(String code, String detail) {
        super(code, detail, null);
    }
}
