"""Whether code that comes with a checkpoint may run. Child processes inherit the answer."""

import os

VARIABLE = "DESPINA_TRUST_REMOTE_CODE"
ADVICE = "If you trust its authors, add --trust-remote-code"


def trusts_remote_code() -> bool:
    return os.environ.get(VARIABLE) == "1"
