-- From format 3 to 4.

CREATE TABLE cubins (
    source  TEXT NOT NULL,
    path    TEXT NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (source, path)
);
