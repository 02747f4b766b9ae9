-- The tables of a new run. A change here needs a script in migrations/. Columns marked JSON hold a record.

CREATE TABLE run (
    id          TEXT NOT NULL,  -- random; ties batch results to this run
    settings    TEXT NOT NULL,  -- JSON: Settings
    environment TEXT,           -- JSON: the Environment of the last GPU that worked on the run
    seconds     REAL NOT NULL DEFAULT 0  -- how long commands have worked on the run
);

CREATE TABLE tasks (
    name    TEXT PRIMARY KEY,
    spec    TEXT NOT NULL,  -- JSON: Task
    facts   TEXT,           -- JSON: TaskFacts
    error   TEXT,
    stopped TEXT,           -- why the last command asked for no more, if not for the count of attempts
    level   INTEGER,        -- with problem, its place in KernelBench, if its path gave one
    problem INTEGER,
    out_of_budget INTEGER NOT NULL DEFAULT 0  -- 1 if a budget is why it stopped
);

-- The content of the tasks' data files, which a Task names by digest.
CREATE TABLE task_data (
    sha256  TEXT PRIMARY KEY,
    content BLOB NOT NULL
);

CREATE TABLE baselines (
    id     INTEGER PRIMARY KEY,
    task   TEXT NOT NULL REFERENCES tasks,
    record TEXT NOT NULL  -- JSON: Baselines, which names its environment
);
CREATE INDEX baselines_by_task ON baselines (task);

CREATE TABLE attempts (
    id      INTEGER PRIMARY KEY,
    task    TEXT NOT NULL REFERENCES tasks,
    origin  TEXT NOT NULL,
    parent  INTEGER REFERENCES attempts,
    intent  TEXT,
    idea    TEXT NOT NULL DEFAULT '',
    prompt  TEXT,  -- JSON: Prompt
    reply   TEXT,  -- JSON: Reply
    kernel  TEXT,  -- JSON: Kernel
    no_code TEXT,
    other_parent INTEGER REFERENCES attempts,
    model   TEXT,
    same_as INTEGER REFERENCES attempts  -- an earlier attempt with the same code, whose verdicts it shares
);
CREATE INDEX attempts_by_task ON attempts (task);
CREATE INDEX attempts_by_original ON attempts (same_as) WHERE same_as NOT NULL;

-- Rows are only added. An attempt's latest verdict in each environment is the one that counts, unless a later
-- judge refused it, or it shares code with an attempt that was refused.
CREATE TABLE verdicts (
    id      INTEGER PRIMARY KEY,
    attempt INTEGER NOT NULL REFERENCES attempts,
    record  TEXT NOT NULL  -- JSON: Verdict
);
CREATE INDEX verdicts_by_attempt ON verdicts (attempt);
CREATE INDEX refusals ON verdicts (attempt)
    WHERE CASE WHEN json_valid(record) THEN json_extract(record, '$.status') END IN ('incorrect', 'rejected');

-- Scores by KernelBench's rules. Rows are only added.
CREATE TABLE scores (
    id          INTEGER PRIMARY KEY,
    attempt     INTEGER NOT NULL REFERENCES attempts,
    environment TEXT NOT NULL,  -- JSON: Environment
    record      TEXT NOT NULL   -- JSON: Score
);
CREATE INDEX scores_by_attempt ON scores (attempt);

-- Each attempt's summary, for the views. It follows from the tables above, and is written in the same transaction.
CREATE TABLE entries (
    attempt INTEGER PRIMARY KEY REFERENCES attempts,
    version INTEGER NOT NULL,  -- rows of another SUMMARY_VERSION count as missing
    record  TEXT NOT NULL,     -- JSON: AttemptSummary
    shapes  TEXT NOT NULL      -- JSON: the attempt's "shapes" in show --json
);

-- Tile kernels as compiled, so that a machine without their compiler can judge and export them.
CREATE TABLE cubins (
    source  TEXT NOT NULL,  -- SHA-256 of the kernel.cu, which several attempts may share
    path    TEXT NOT NULL,  -- as in an export: the architecture, then a cubin or the JSON that describes it
    content BLOB NOT NULL,  -- compressed by zlib
    PRIMARY KEY (source, path)
);

-- Winners copied from other runs.
CREATE TABLE examples (
    record TEXT NOT NULL UNIQUE  -- JSON: Example
);

-- One row in a run of `optimize`, and otherwise none.
CREATE TABLE workload (
    record TEXT NOT NULL  -- JSON: Workload
);
