"""The sizes above which a request is refused."""

MAX_VOCABULARY = 1 << 21
MAX_HISTORY = 1 << 21
MAX_ITEMS = 1 << 21  # in any list among the parameters
MAX_BAD_WORD_TOKENS = 1 << 24  # in all the words together
MAX_MATCH = 256  # the longest n-gram, bad word, biased sequence, breaker, marker, period, or repeat for DRY
MAX_SEQUENCE_TOKENS = 1 << 18  # in all biased sequences together, and in all of DRY's breakers
MAX_SAME_ENDING = 1024  # biased sequences that end in one token. One thread tests them all.
MAX_SAME_ENDING_TOKENS = 1 << 14  # in those
MAX_FORCED = 1 << 16
MAX_POSITION = (1 << 32) - 1
MAX_LOOP_COUNT = 128
MAX_OWN_STAGES = 4
MAX_PROGRAM = 64  # operations in a user's stage
MAX_LOGPROBS = 256
MAX_DRAFT = 64
MAX_TOKEN_ID = (1 << 31) - 1
MAX_BATCH_ROWS = 1 << 21
MAX_INTEGER_BITS = 1024  # as in a float; Python cannot print or store integers of any size
