"""How much the studio takes, and how it refuses."""

from yue2_base import InputError

JSON_BYTES = 4 * 2**20
SCORE_BYTES = 16 * 2**20
RECORDING_BYTES = 300 * 2**20  # 15 minutes of 24-bit WAV.
SECONDS = 900  # Of a recording, and of a score.
BARS = 1000
WAITING_JOBS = 128
CRASHES = 3  # A job during which the studio dies so often is not begun again.
ENDED_JOBS = 1000  # Older ones are forgotten. Their songs stay.


class Missing(InputError):
    status = 404


class Taken(InputError):
    status = 409


class TooLarge(InputError):
    status = 413


class Busy(InputError):
    status = 429
