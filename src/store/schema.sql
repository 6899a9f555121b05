-- Format 1. Times are milliseconds of the store's own clock, unless they say otherwise.

CREATE TABLE meta (
    instance INTEGER NOT NULL,
    clock INTEGER NOT NULL
) STRICT;

-- Totals by account, kept in step with the rows by each transaction.
CREATE TABLE ledger (
    account TEXT PRIMARY KEY,
    bytes INTEGER NOT NULL,
    unfinished INTEGER NOT NULL,
    dead INTEGER NOT NULL
) STRICT, WITHOUT ROWID;

-- Messages and outcomes, apart from their rows so that a change of state does not rewrite them.
CREATE TABLE blobs (
    id INTEGER PRIMARY KEY,
    data BLOB NOT NULL
) STRICT;

CREATE TABLE outbox (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    sender TEXT NOT NULL,
    recipient TEXT NOT NULL,
    action TEXT NOT NULL,
    digest BLOB NOT NULL,
    lane TEXT NOT NULL,                     -- the queue that this copy is in
    session TEXT,                           -- sender, queue and session: the scope of ordering
    priority INTEGER NOT NULL,
    state INTEGER NOT NULL,                 -- see delivery::outbox::state
    created INTEGER NOT NULL,
    created_unix INTEGER NOT NULL,          -- for people only
    size INTEGER NOT NULL,
    message INTEGER,
    outcome INTEGER,
    reply_id TEXT,                          -- of the later message that is its reply
    callback TEXT,                          -- or the tag of its owner; see delivery::outbox::owned
    store INTEGER,                          -- the instance that it is pinned to
    resent INTEGER NOT NULL DEFAULT 0,      -- it may have arrived at that store
    redelivered INTEGER NOT NULL DEFAULT 0, -- it may have run elsewhere, or before a replay
    acked INTEGER NOT NULL DEFAULT 0,
    cancel INTEGER NOT NULL DEFAULT 0,
    round INTEGER NOT NULL DEFAULT 0,       -- replays so far, and returns unclaimed
    forget INTEGER                          -- set once it is finished and not a dead letter
) STRICT;

CREATE INDEX outbox_by_id ON outbox (id);
CREATE INDEX outbox_in_order ON outbox (state, lane, priority DESC, seq) WHERE forget IS NULL;
CREATE INDEX outbox_by_session ON outbox (session, seq) WHERE session IS NOT NULL AND state < 3;
CREATE INDEX outbox_dead ON outbox (seq) WHERE state = 3;
CREATE INDEX outbox_to_forget ON outbox (forget) WHERE forget IS NOT NULL;

CREATE TABLE inbox (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    sender TEXT NOT NULL,
    recipient TEXT NOT NULL,
    action TEXT NOT NULL,
    digest BLOB NOT NULL,
    size INTEGER NOT NULL,
    blob INTEGER NOT NULL,                  -- the message, then its outcome
    terms BLOB NOT NULL,
    created INTEGER NOT NULL,
    seen INTEGER NOT NULL,                  -- the agent may have seen it
    attempts INTEGER NOT NULL DEFAULT 0,
    round INTEGER NOT NULL,
    replied INTEGER NOT NULL DEFAULT 0,     -- the outcome is the agent's reply
    forget INTEGER                          -- set once it has an outcome
) STRICT;

CREATE INDEX inbox_by_id ON inbox (id);
CREATE INDEX inbox_to_forget ON inbox (forget);

-- Workflows as their runs began with them, each kept while it has runs.
CREATE TABLE definitions (
    digest BLOB PRIMARY KEY,
    runs INTEGER NOT NULL,
    json TEXT NOT NULL
) STRICT;

CREATE TABLE runs (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,  -- never reused, as a message may outlast its run
    id TEXT NOT NULL,
    workflow TEXT NOT NULL,
    digest BLOB NOT NULL,                   -- of its input
    definition BLOB NOT NULL,
    state TEXT NOT NULL,
    size INTEGER NOT NULL,
    due INTEGER,                            -- its next deadline, or once it is over, when it is forgotten
    record TEXT NOT NULL                    -- see workflow::run::RunRecord
) STRICT;

CREATE UNIQUE INDEX runs_by_id ON runs (id, workflow);
CREATE INDEX runs_by_state ON runs (workflow, state);
CREATE INDEX runs_due ON runs (due) WHERE due IS NOT NULL;

-- Inputs, replies and errors, apart from their runs so that a step does not rewrite them.
CREATE TABLE run_values (
    run INTEGER NOT NULL,
    kind INTEGER NOT NULL,                  -- see workflow::run::ValueKey
    step INTEGER NOT NULL,
    call INTEGER NOT NULL,
    json BLOB NOT NULL
) STRICT;

CREATE UNIQUE INDEX run_values_by_slot ON run_values (run, kind, step, call);
