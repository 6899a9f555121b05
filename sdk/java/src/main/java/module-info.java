/** Sends and handles envelopes through an a2a-sidecar, which does the retrying, breaking and balancing. */
module a2asidecar {
    requires java.net.http;
    requires transitive jdk.httpserver;

    exports a2asidecar;
}
