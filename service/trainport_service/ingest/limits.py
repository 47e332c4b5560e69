"""The most that is taken in. docs/data.md lists these."""

MAX_BYTES = 50 * 2**30
MAX_EXPANSION = 200
# Small files of repeated rows pack far better than that, and do no harm.
FREE_EXPANSION_BYTES = 32 * 2**20
MAX_PACKING_DEPTH = 3
MAX_MEMBERS = 2_000_000
MAX_IMAGE_BYTES = 256 * 2**20

MAX_ROWS = 1_000_000_000
MAX_COLUMNS = 10_000
MAX_NAME_CHARACTERS = 1000
MAX_CELL_BYTES = 2**20
MAX_ROW_CHARACTERS = 16 * 2**20

MEMORY_BYTES = 4 * 2**30
SECONDS_FOR_A_FILE = 2 * 3600
SECONDS_FOR_A_FOLDER = 12 * 3600
