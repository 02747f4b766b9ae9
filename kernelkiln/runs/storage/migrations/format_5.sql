-- From format 4 to 5.

ALTER TABLE tasks ADD COLUMN level INTEGER;
ALTER TABLE tasks ADD COLUMN problem INTEGER;
CREATE TABLE scores (
    id          INTEGER PRIMARY KEY,
    attempt     INTEGER NOT NULL REFERENCES attempts,
    environment TEXT NOT NULL,
    record      TEXT NOT NULL
);
CREATE INDEX scores_by_attempt ON scores (attempt);
