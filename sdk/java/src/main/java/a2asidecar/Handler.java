package a2asidecar;

/** Gets the messages of one action. */
@FunctionalInterface
public interface Handler {
    /** Returns the reply's payload, or throws a {@link CallException} to answer with that class of error. */
    Object handle(Message message) throws Exception;
}
