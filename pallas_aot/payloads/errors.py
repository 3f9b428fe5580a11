"""Every error that pallas-aot raises, one class for each cause."""


class PallasAotError(Exception):
    """The base class of all pallas-aot errors."""


class UsageError(PallasAotError):
    """Options contradict each other or refer to something that does not exist."""


class ManifestError(UsageError):
    """The manifest is invalid. The message has one `file:line:column` entry for each diagnostic."""


class MissingDependencyError(PallasAotError):
    """A required package is not installed or has an unsupported version."""


class BuildError(PallasAotError):
    """At least one signature could not be traced or lowered."""


class RegistryError(PallasAotError):
    """A registry cannot be found, reached or written."""


class DamagedRegistryError(RegistryError):
    """A file of the registry is missing or does not match its digest."""


class FormatError(RegistryError):
    """A registry or lockfile has a format that requires a newer pallas-aot."""


class LockError(PallasAotError):
    """A lockfile is missing, corrupt or out of date, or pins a revision that is not in the registry."""


class TargetError(PallasAotError):
    """The host matches none of the built targets, or does not match the requested target."""


class UnknownKernelError(UsageError, KeyError):
    """The registry or manifest has no kernel of that name."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would print the message's repr.


class CallError(PallasAotError, TypeError):
    """The arguments do not bind to the function's parameters, or cannot be declared."""


class UndeclaredCallError(PallasAotError):
    """The call's shapes, dtypes or static values were not built."""


class DeviceError(PallasAotError):
    """A tensor is not on the framework's device, `make_fx` cannot trace it, or torch_xla is set to downcast it."""


class GradientError(PallasAotError):
    """A requested derivative was not built."""


class ShardingError(PallasAotError):
    """Partition specs are incompatible with the mesh or the tensors, or two barriers have one `collective_id`."""
