-- From format 7 to 8. Facts that only the wording of messages held become fields. The function is in __init__.py.

ALTER TABLE tasks ADD COLUMN out_of_budget INTEGER NOT NULL DEFAULT 0;
UPDATE tasks SET out_of_budget = 1 WHERE stopped GLOB 'the budget of *';
UPDATE verdicts SET record = verdict_in_format_8(record);
