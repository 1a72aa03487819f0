"""Sizes that keep memory flat. `docs/sources.md` states them."""

BATCH_ROWS = 10_000
BATCH_BYTES = 8 * 2**20
# Python objects are converted this many rows at a time.
OBJECT_ROWS = 1_000
ROW_BYTES = 64 * 2**20
# Counted before parsing, since a short value takes some 30 times its size once parsed.
ROW_SEPARATORS = 2_000_000
COLUMNS = 20_000
NESTING = 32
FOLDER_DEPTH = 100
DELTA_LINE_BYTES = 64 * 2**20
# An object with more keys than this is a lookup table, which makes a poor struct.
STRUCT_FIELDS = 1_000
# A spreadsheet can pad its data with a million empty rows.
EMPTY_RUN = 2_000_000
# More rows than this are never taken for a report's footer.
FOOTER_ROWS = 20

# A sheet is held whole, as a rectangle, by the process that unpacks it.
WORKBOOK_BYTES = 512 * 2**20
WORKBOOK_MEMORY = 2**30
SHEET_CELLS = 20_000_000
# Real workbooks unpack to 5 to 30 times their size. Up to the second number, any ratio is harmless.
WORKBOOK_RATIO = 100
SMALL_WORKBOOK_BYTES = 32 * 2**20

# A document is held whole too. The first limit is on the file, and on all that it unpacks to.
DOCUMENT_BYTES = 256 * 2**20
DOCUMENT_MEMORY = 2**30
DOCUMENT_SECONDS = 120

ROW_TOO_LARGE = f"the row is larger than the limit of {ROW_BYTES >> 20} MB"
TOO_MANY_SEPARATORS = f"the row has more than the limit of {ROW_SEPARATORS:,} separators"
TOO_MANY_COLUMNS = f"there are more than the limit of {COLUMNS:,} columns"
TOO_DEEP = f"values are nested deeper than the limit of {NESTING} levels"
TOO_MANY_EMPTY = f"more than the limit of {EMPTY_RUN:,} empty rows follow one another"
