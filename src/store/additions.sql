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

-- The messages whose reply is still to come, which `outbox_in_order` does not have. See delivery::outbox::waiting.
CREATE INDEX IF NOT EXISTS outbox_awaiting_reply ON outbox (lane, state, priority, seq) WHERE state = 4 OR state = 7;
