-- Created at each start if they are missing. They are optional in format 1, so older releases ignore them.

-- Rows of the outbox and the inbox whose replies have reached their readers, and so may be deleted to make space.
CREATE TABLE IF NOT EXISTS delivered (
    account TEXT NOT NULL,
    seq INTEGER NOT NULL,
    PRIMARY KEY (account, seq)
) STRICT, WITHOUT ROWID;

-- The stores that were merged into this one.
CREATE TABLE IF NOT EXISTS adopted (
    instance INTEGER PRIMARY KEY
) STRICT;

-- The rows of the outbox that one of those stores had granted to a replica. See delivery::outbox::adoption.
CREATE TABLE IF NOT EXISTS adopted_grants (
    seq INTEGER PRIMARY KEY,
    round INTEGER NOT NULL,
    origin INTEGER NOT NULL,                -- the store whose reply address the replica has
    origin_seq INTEGER NOT NULL             -- the row there, as in the reply's tag
) STRICT;

-- The messages whose reply is still to come, which `outbox_in_order` does not have. See delivery::outbox::waiting.
CREATE INDEX IF NOT EXISTS outbox_awaiting_reply ON outbox (lane, state, priority, seq) WHERE state = 4 OR state = 7;

-- The tasks that a broker has, for which their sessions wait.
CREATE INDEX IF NOT EXISTS outbox_published_tasks ON outbox (session) WHERE state = 7 AND callback = 'own task';

-- The messages of a task are in the outbox.
CREATE TABLE IF NOT EXISTS tasks (
    seq INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    scope TEXT NOT NULL,                    -- its agent's name and its owner
    context TEXT NOT NULL,
    state INTEGER NOT NULL,                 -- see tasks::TaskState
    updated_unix INTEGER NOT NULL,
    idle_since INTEGER,                     -- set while it is not working
    size INTEGER NOT NULL,
    record BLOB NOT NULL                    -- see tasks::record
) STRICT;

CREATE UNIQUE INDEX IF NOT EXISTS tasks_by_id ON tasks (id);
CREATE INDEX IF NOT EXISTS tasks_by_update ON tasks (scope, updated_unix, seq, state, context);
CREATE INDEX IF NOT EXISTS tasks_idle ON tasks (idle_since) WHERE idle_since IS NOT NULL;

-- Where a sender's next skill call to this sidecar's A2A agent goes. See inbound::skills::a2a::conversations.
CREATE TABLE IF NOT EXISTS conversations (
    seq INTEGER PRIMARY KEY,
    sender TEXT NOT NULL,
    is_task INTEGER NOT NULL,               -- whether `id` is that of a task, and not of a session
    id TEXT NOT NULL,
    context TEXT,
    task TEXT,                              -- set while it waits for input
    message TEXT NOT NULL,
    updated INTEGER NOT NULL,
    UNIQUE (sender, is_task, id)
) STRICT;

-- The user that each task, context and session of this sidecar's agent belongs to. See inbound::ownership::records.
CREATE TABLE IF NOT EXISTS owners (
    seq INTEGER PRIMARY KEY,
    state INTEGER NOT NULL UNIQUE,          -- the digest of its kind and id
    owner INTEGER NOT NULL                  -- a digest of the user's id
) STRICT;

CREATE INDEX IF NOT EXISTS owners_by_owner ON owners (owner);

-- What each row that is stored for a gateway's user counts toward their share. See store::shares.
CREATE TABLE IF NOT EXISTS charges (
    kind INTEGER NOT NULL,                  -- see store::RowKind
    seq INTEGER NOT NULL,
    user TEXT NOT NULL,
    bytes INTEGER NOT NULL,
    least INTEGER NOT NULL,                 -- `bytes` stays at least this when the row shrinks
    PRIMARY KEY (kind, seq)
) STRICT, WITHOUT ROWID;

-- The sum of each user's charges.
CREATE TABLE IF NOT EXISTS shares (
    user TEXT PRIMARY KEY,
    bytes INTEGER NOT NULL
) STRICT, WITHOUT ROWID;
