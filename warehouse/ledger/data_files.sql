CREATE TABLE data_files (
    table_name TEXT NOT NULL,
    key TEXT NOT NULL,
    path TEXT NOT NULL,
    size_bytes INTEGER NOT NULL,
    row_count INTEGER NOT NULL,
    checksum TEXT NOT NULL,
    PRIMARY KEY (table_name, key)
) WITHOUT ROWID;

-- The last commit that wrote or removed each partition.
CREATE TABLE partition_commits (
    table_name TEXT NOT NULL,
    key TEXT NOT NULL,
    commit_number INTEGER NOT NULL,
    PRIMARY KEY (table_name, key)
) WITHOUT ROWID;
