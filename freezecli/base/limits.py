"""How much of anything freezecli reads or generates. Each limit lies well above real use."""

MIB, GIB = 1 << 20, 1 << 30

RECIPE_BYTES = 1 * MIB
RECIPE_VALUES = 100_000
RECIPE_NESTING = 32

ARCHIVE_ENTRIES = 200_000
# Weights hardly compress, and code that does is small. An archive may unpack to this, plus a multiple of itself.
UNPACKED_BYTES = 256 * MIB
UNPACKED_RATIO = 20

GENERATED_INPUT_BYTES = 2 * GIB
INPUT_AXES = 64

MODULE_NESTING = 256
FUNCTION_NESTING = 100  # the ONNX checker's
