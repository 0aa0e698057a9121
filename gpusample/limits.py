"""The sizes above which a request is refused."""

MAX_VOCABULARY = 1 << 21
MAX_HISTORY = 1 << 21
MAX_ITEMS = 1 << 21  # in any list among the parameters
MAX_BAD_WORD_TOKENS = 1 << 24  # in all the words together
MAX_MATCH = 256  # the longest n-gram, bad word, or repeat that DRY looks for
MAX_LOGPROBS = 256
MAX_DRAFT = 64
MAX_TOKEN_ID = (1 << 31) - 1
MAX_BATCH_ROWS = 1 << 21
MAX_INTEGER_BITS = 1024  # as in a float; Python cannot print or store integers of any size
