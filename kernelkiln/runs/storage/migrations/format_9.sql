-- From format 8 to 9. Records also gain fields, which earlier versions would take for damage.

CREATE TABLE task_data (
    sha256  TEXT PRIMARY KEY,
    content BLOB NOT NULL
);
