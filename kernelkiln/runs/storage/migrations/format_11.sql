-- From format 10 to 11.

CREATE TABLE workload (
    record TEXT NOT NULL
);
