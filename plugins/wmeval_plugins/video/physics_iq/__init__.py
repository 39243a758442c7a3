"""The Physics-IQ benchmark: where, when and how much a generated video moves, relative to a second real take."""
