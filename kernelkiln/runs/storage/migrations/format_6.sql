-- From format 5 to 6. Records also gain fields, which earlier versions would take for damage.

CREATE INDEX refusals ON verdicts (attempt)
    WHERE CASE WHEN json_valid(record) THEN json_extract(record, '$.status') END IN ('incorrect', 'rejected');
