-- From format 2 to 3. The store fills the new table with summaries.

CREATE INDEX attempts_by_original ON attempts (same_as) WHERE same_as NOT NULL;
CREATE TABLE entries (
    attempt INTEGER PRIMARY KEY REFERENCES attempts,
    version INTEGER NOT NULL,
    record  TEXT NOT NULL,
    shapes  TEXT NOT NULL
);
