CREATE TABLE loads (
    id INTEGER PRIMARY KEY,
    dataset TEXT NOT NULL,
    day TEXT NOT NULL,
    digest TEXT NOT NULL,
    size INTEGER NOT NULL,
    state TEXT NOT NULL,
    released INTEGER NOT NULL DEFAULT 0,
    accepted INTEGER NOT NULL DEFAULT 0,
    rows INTEGER,
    age INTEGER NOT NULL,
    last_event INTEGER NOT NULL DEFAULT 0,
    changed_at TEXT NOT NULL DEFAULT '',
    UNIQUE (dataset, day, digest)
);
CREATE UNIQUE INDEX one_of_each ON loads (dataset, state, day) WHERE state IN ('live', 'held');
CREATE INDEX by_size ON loads (dataset, size);

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    load_id INTEGER NOT NULL REFERENCES loads,
    at TEXT NOT NULL,
    action TEXT NOT NULL,
    who TEXT NOT NULL,
    reason TEXT NOT NULL,
    details TEXT NOT NULL
);
CREATE INDEX by_load ON events (load_id);

-- JSON about a load: its report, its columns, and each measurement under its definition.
CREATE TABLE facts (
    load_id INTEGER NOT NULL REFERENCES loads,
    key TEXT NOT NULL,
    value TEXT NOT NULL,
    PRIMARY KEY (load_id, key)
);

CREATE TABLE restarts (
    load_id INTEGER NOT NULL REFERENCES loads,
    key TEXT NOT NULL,
    PRIMARY KEY (key, load_id)
);

CREATE TABLE notes (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    table_name TEXT NOT NULL,
    day TEXT NOT NULL,
    text TEXT NOT NULL,
    who TEXT NOT NULL,
    at TEXT NOT NULL
);

CREATE TABLE outbox (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    notice TEXT NOT NULL,
    delivered_to TEXT NOT NULL DEFAULT '[]'
);

-- JSON about the store: the commit counter, and each table and view of the warehouse.
CREATE TABLE store_settings (
    key TEXT PRIMARY KEY,
    value TEXT NOT NULL
);
