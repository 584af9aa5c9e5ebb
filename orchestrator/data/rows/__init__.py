"""Parse a row as plain text, a conversation or token ids, in the conventions of the common trainers.

`shapes.py` decides which column plays which part, and `parse.py` reads those columns. Every conversation becomes the
`Conversation` of `turns.py`, which is all that the later steps see.

To support a new row format, change the first of these that is enough:

- For a new name of a column, add it to `COLUMN_NAMES` in `shapes.py`.
- For a new role, key or content part in a message, add it to the tables at the top of `conversations.py`.
- For a new structure of the list of messages, add a case to `read_messages` in `conversations.py`.
- For a new way to write tools or calls to them, see `tool_calls.py`.
- For a new combination of columns, add it to `_choose_parts` in `shapes.py`, and read it in `parse_row`.

Test it in tests/data/test_shapes.py. A new type of file, as opposed to a new layout of a row, belongs in `formats/`.
"""
