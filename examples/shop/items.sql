CREATE TABLE items AS SELECT 'tea' AS name;
