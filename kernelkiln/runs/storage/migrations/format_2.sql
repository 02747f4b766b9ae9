-- From format 1 to 2.

ALTER TABLE run ADD COLUMN seconds REAL NOT NULL DEFAULT 0;
ALTER TABLE tasks ADD COLUMN stopped TEXT;
ALTER TABLE attempts ADD COLUMN other_parent INTEGER REFERENCES attempts;
ALTER TABLE attempts ADD COLUMN model TEXT;
ALTER TABLE attempts ADD COLUMN same_as INTEGER REFERENCES attempts;
CREATE INDEX baselines_by_task ON baselines (task);
CREATE TABLE examples (record TEXT NOT NULL UNIQUE);
