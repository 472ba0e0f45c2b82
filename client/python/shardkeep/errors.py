"""The exceptions that Shardkeep raises."""


class ShardkeepError(RuntimeError):
    """The base of all of them. The message names the cause and the remedy."""


class UsageError(ShardkeepError, ValueError):
    """Something that was asked for is wrong or not supported, or the ranks disagree."""


class StepAborted(ShardkeepError):
    """A member of the group died, froze or left, and the model cannot train on."""


def from_status(code: str, message: str) -> ShardkeepError:
    """Returns the exception for a gRPC status code, given by name."""
    if code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"):
        return UsageError(message)
    return StepAborted(message) if code == "ABORTED" else ShardkeepError(message)
