"""Defines the exceptions that Shardkeep raises."""


class ShardkeepError(RuntimeError):
    """All of Shardkeep's errors derive from this. The message names the cause and the remedy."""


class UsageError(ShardkeepError, ValueError):
    """Something that was asked for is wrong or not supported, or the ranks disagree."""


class StepAborted(ShardkeepError):
    """A member of the group died, froze or left, and the step has not happened.

    A loop that resumes from `optimizer.committed_steps` may go on. Any other loop must end.
    """


class NoCheckpoint(UsageError):
    """The directory that was given holds no checkpoint."""


class JobEnded(ShardkeepError):
    """The job that a feed reads has ended, so no more weights will come."""


def from_status(code: str, message: str) -> ShardkeepError:
    """Returns the exception for a gRPC status code, given by name."""
    if code in ("INVALID_ARGUMENT", "FAILED_PRECONDITION"):
        return UsageError(message)
    if code == "OUT_OF_RANGE":
        return JobEnded(message)
    if code == "NOT_FOUND":
        return NoCheckpoint(message)
    return StepAborted(message) if code == "ABORTED" else ShardkeepError(message)
